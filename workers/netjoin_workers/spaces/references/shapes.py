"""Distances between points and shapes, by orthogonal projection."""

from fractions import Fraction
from typing import NamedTuple, override

import numpy as np

from netjoin_workers.spaces.references.base import RELATIVE_TOLERANCE, SUBNORMAL_TOLERANCE, Array, Tolerance
from netjoin_workers.spaces.references.dense import DenseReference, compute_norms

_MIN_GRAM_EIGENVALUE = 1e-6  # below this a basis is ill-conditioned, and QR in float64 is too inaccurate


class _ParametricShapes(NamedTuple):
    """Each shape is the points within its radius of `anchor + t @ basis`, for t between its two limits."""

    anchors: Array  # `(shape_count, dimensions)`
    bases: Array  # orthonormal `(shape_count, rank, dimensions)`
    min_parameters: Array  # `(shape_count,)`, as are the next two
    max_parameters: Array
    radii: Array


def _orthogonalize_exactly(basis: Array) -> Array:
    """Apply Gram-Schmidt to the rows of `basis`, in rational arithmetic."""
    rows = np.array([[*map(Fraction, row)] for row in basis])
    for index, row in enumerate(rows):
        rows[index + 1 :] -= np.outer(rows[index + 1 :] @ row / (row @ row), row)
    return np.asarray(rows, np.float64)


def _normalize_vectors(vectors: Array) -> Array:
    """Scale to unit norm along the last axis. A zero vector is unchanged."""
    norms = compute_norms(vectors.reshape(-1, vectors.shape[-1])).reshape(*vectors.shape[:-1], 1)
    return np.asarray(vectors / np.where(norms > 0, norms, 1))


class Shapes(DenseReference):
    def _parametrize_shapes(self, rows: Array) -> _ParametricShapes:
        dimensions = self.space.dimensions
        anchors, other_columns = rows[:, :dimensions], rows[:, dimensions:]
        zeros = np.zeros(len(rows))
        if self.space.kind == "balls":
            return _ParametricShapes(anchors, np.empty((len(rows), 0, dimensions)), zeros, zeros, other_columns[:, 0])
        if self.space.kind == "segments":
            directions = other_columns - anchors
            bases = _normalize_vectors(directions)[:, None]
            return _ParametricShapes(anchors, bases, zeros, compute_norms(directions), zeros)
        input_bases = other_columns.reshape(len(rows), self.space.rank, dimensions)
        bases = _normalize_vectors(input_bases)
        if self.space.rank > 1:
            for index in np.flatnonzero(np.linalg.eigvalsh(bases @ bases.mT)[:, 0] < _MIN_GRAM_EIGENVALUE):
                bases[index] = _normalize_vectors(_orthogonalize_exactly(input_bases[index]))
            bases = np.linalg.qr(bases.mT)[0].mT
        return _ParametricShapes(anchors, bases, zeros - np.inf, zeros + np.inf, zeros)

    @override
    def compute_paired_distances(self, left: Array, right: Array) -> Array:
        points, shape_rows = sorted((left, right), key=lambda rows: rows.shape[1])
        shapes = self._parametrize_shapes(shape_rows)
        offsets = points - shapes.anchors
        projections = np.vecdot(shapes.bases, offsets[:, None])
        parameters = np.clip(projections, shapes.min_parameters[:, None], shapes.max_parameters[:, None])
        residuals = offsets - (parameters[..., None] * shapes.bases).sum(axis=1)
        return np.asarray(np.maximum(compute_norms(residuals) - shapes.radii, 0))

    @override
    def find_prunable_pairs(self, left: Array, right: Array, max_distances: Array) -> Array:
        if left.shape[1] > right.shape[1]:
            return self._find_prunable_shapes(right, left, max_distances.T).T
        return self._find_prunable_shapes(left, right, max_distances)

    def _find_prunable_shapes(self, points: Array, shape_rows: Array, max_distances: Array) -> Array:
        """Return bool `(point_count, shape_count)`, from squared distances that are expanded into matrix products."""
        shapes = self._parametrize_shapes(shape_rows)
        origin = points[:1].sum(axis=0)  # the first point, if there is one; centring reduces cancellation
        points, anchors = points - origin, shapes.anchors - origin
        squared_norms = np.vecdot(points, points)[:, None] + np.vecdot(anchors, anchors)
        squared_bounds = squared_norms * (1 - 10 * RELATIVE_TOLERANCE) - 2 * points @ anchors.T - 1e-300
        for directions in shapes.bases.transpose(1, 0, 2):
            projections = points @ directions.T - np.vecdot(anchors, directions)
            parameters = np.clip(projections, shapes.min_parameters, shapes.max_parameters)
            squared_bounds -= parameters * (2 * projections - parameters)
        return np.asarray(squared_bounds > (max_distances + shapes.radii) ** 2)

    @override
    def get_tolerance(self, left_norm: float, right_norm: float) -> Tolerance:
        """Scale with the norms, since the projection's cancellation error grows with the distance from the anchor."""
        norm_term = (left_norm + right_norm) / 10
        return lambda distance: (np.abs(distance) + norm_term) * RELATIVE_TOLERANCE + SUBNORMAL_TOLERANCE

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        orthogonalization_seconds = 5e-6 if self.space.rank > 1 else 0.0
        return dimensions * 1e-8 + 2e-7 + orthogonalization_seconds, dimensions * 1e-10 + 3e-8
