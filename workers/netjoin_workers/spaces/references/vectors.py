"""Euclidean, dot and cosine distance, with lower bounds from one matrix product."""

from abc import abstractmethod
from typing import override

import numpy as np

from netjoin_workers.spaces.references.base import RELATIVE_TOLERANCE, Array, Tolerance
from netjoin_workers.spaces.references.dense import DenseReference, compute_norms, subtract_rows

_MIN_SQUARED_NORM = 1e-280  # a smaller one may have lost terms to underflow, so it gives no bound


class _InnerProductReference(DenseReference):
    @abstractmethod
    def compute_min_products(self, left_squares: Array, right_squares: Array, max_distances: Array) -> Array:
        """Return a lower bound on the inner product of rows with these squared norms that are within the distance."""

    @override
    def find_prunable_pairs(self, left: Array, right: Array, max_distances: Array) -> Array:
        min_products = self.compute_min_products(np.vecdot(left, left)[:, None], np.vecdot(right, right), max_distances)
        return np.asarray((left @ right.T < min_products) & (min_products < np.inf))

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        return dimensions * 1.5e-9, dimensions * 7.5e-11 + 1.2e-8


class Euclidean(_InnerProductReference):
    @override
    def compute_paired_distances(self, left: Array, right: Array) -> Array:
        return compute_norms(subtract_rows(left, right))

    @override
    def compute_min_products(self, left_squares: Array, right_squares: Array, max_distances: Array) -> Array:
        left_terms = (left_squares * (1 - RELATIVE_TOLERANCE) - max_distances**2 - 1e-300) / 2
        return np.asarray(left_terms + right_squares * (0.5 - RELATIVE_TOLERANCE))


class Dot(_InnerProductReference):
    @override
    def compute_paired_distances(self, left: Array, right: Array) -> Array:
        return np.asarray(-np.vecdot(left.real, right.real))

    @override
    def get_tolerance(self, left_norm: float, right_norm: float) -> Tolerance:
        """Scale with the norms, since the terms of a product may cancel."""
        return lambda distance: (np.abs(distance) + left_norm * right_norm) * RELATIVE_TOLERANCE + 1e-315

    def convert_to_products(self, distances: Array, norm_products: Array) -> Array:
        """Return the inner product of rows that are at `distances`."""
        return np.asarray(-distances)

    @override
    def compute_min_products(self, left_squares: Array, right_squares: Array, max_distances: Array) -> Array:
        norm_products = np.sqrt(left_squares) * np.sqrt(right_squares)
        min_products: Array = (
            self.convert_to_products(max_distances, norm_products) - RELATIVE_TOLERANCE * norm_products
        )
        min_products[(left_squares < _MIN_SQUARED_NORM) | (right_squares < _MIN_SQUARED_NORM)] = -np.inf
        return min_products


class Cosine(Dot):
    @override
    def compute_paired_distances(self, left: Array, right: Array) -> Array:
        left, right = left.real, right.real  # the tolerance exceeds the imaginary parts' effect, as under dot
        differences = left / compute_norms(left)[:, None] - right / compute_norms(right)[:, None]
        return np.asarray(compute_norms(differences) ** 2 / 2)

    @override
    def get_tolerance(self, left_norm: float, right_norm: float) -> Tolerance:
        return lambda distance: np.abs(distance) * RELATIVE_TOLERANCE + 1e-14 * np.sqrt(np.abs(distance)) + 1e-28

    @override
    def convert_to_products(self, distances: Array, norm_products: Array) -> Array:
        return np.asarray((1 - distances) * norm_products)
