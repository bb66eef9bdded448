"""Great-circle distance, from the sum and the difference of two unit vectors."""

from typing import ClassVar, override

import numpy as np

from netjoin_workers.spaces.references.base import RELATIVE_TOLERANCE, Array, Tolerance
from netjoin_workers.spaces.references.dense import DenseReference


class Haversine(DenseReference):
    latitude_axis: ClassVar[int] = 0
    sphere_radius: ClassVar[float] = 6_371_008.8
    absolute_tolerance: ClassVar[float] = 3e-8

    def _compute_unit_vectors(self, degrees: Array) -> Array:
        latitudes = np.radians(degrees[:, self.latitude_axis])
        longitudes = np.radians(degrees[:, 1 - self.latitude_axis])
        cosines = np.cos(latitudes)
        return np.column_stack([cosines * np.cos(longitudes), cosines * np.sin(longitudes), np.sin(latitudes)])

    @override
    def compute_paired_distances(self, left: Array, right: Array) -> Array:
        left, right = self._compute_unit_vectors(left), self._compute_unit_vectors(right)
        half_angles = np.arctan2(np.linalg.norm(left - right, axis=1), np.linalg.norm(left + right, axis=1))
        return np.asarray(2 * self.sphere_radius * half_angles)

    @override
    def get_tolerance(self, left_norm: float, right_norm: float) -> Tolerance:
        return lambda distance: np.abs(distance) * RELATIVE_TOLERANCE + self.absolute_tolerance

    @override
    def find_prunable_pairs(self, left: Array, right: Array, max_distances: Array) -> Array:
        """Bound with the difference in latitude."""
        differences = np.abs(left[:, self.latitude_axis, None] - right[:, self.latitude_axis])
        return np.asarray(differences > np.degrees(max_distances / self.sphere_radius) + 1e-9)

    @override
    def estimate_seconds(self, dimensions: int) -> tuple[float, float]:
        return 5e-9, 1.5e-8


class Angular(Haversine):
    latitude_axis = 1
    sphere_radius = 180 / np.pi
    absolute_tolerance = 3e-13
