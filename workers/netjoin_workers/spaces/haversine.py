"""Great-circle distances between coordinates in degrees, in metres or in degrees. Rows are embedded as unit vectors.

Sine and arcsine are Taylor series here: libm's differ in their last bit between processors, and are slower.
"""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, ClassVar, override

import numpy as np

from netjoin_workers.jit import Array, ir_inline_jit, kernel, make_read_only
from netjoin_workers.spaces.base import RADIUS_MARGIN, EmbeddedRows, Side, Space, Values, Vectors

EARTH_RADIUS = 6_371_008.8  # the mean radius, in metres
_DEGREES_PER_RADIAN = 180 / math.pi
_UNIT_VECTOR_ERROR = 1e-14  # absolute, in the embedding

# Coefficients of the odd powers, the highest first.
_SINE_COEFFICIENTS = tuple((-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(11)))
_ARCSINE_COEFFICIENTS = tuple(math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in reversed(range(11)))
_MAX_SERIES_HAVERSINE = 0.04  # up to this squared sine, the arcsine series is accurate to the last bit


@ir_inline_jit
def _evaluate_odd_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    square = x * x
    total = 0.0
    for coefficient in coefficients:
        total = total * square + coefficient
    return total * x


@ir_inline_jit
def _compute_sine(degrees: float) -> float:
    """Return the sine of an angle between -90 and 90 degrees."""
    return _evaluate_odd_polynomial(_SINE_COEFFICIENTS, degrees * (math.pi / 180))


@kernel
def _normalize_coordinates(degrees: Array, latitude_axis: int) -> tuple[Array, Array]:
    """Return float64 `(row_count, 2)` `degrees` with longitudes wrapped to [-180, 180], and the latitudes' cosines.

    The cosines are float64 `(row_count,)`, and NaN where a coordinate is out of range.
    """
    coordinates = np.empty((len(degrees), 2))
    cosines = np.empty(len(degrees))
    longitude_axis = 1 - latitude_axis
    for i in range(len(degrees)):
        latitude, longitude = degrees[i, latitude_axis], degrees[i, longitude_axis]
        is_valid = (abs(latitude) <= 90) & (longitude >= -180) & (longitude <= 360)
        coordinates[i, latitude_axis] = latitude
        coordinates[i, longitude_axis] = longitude - 360 if is_valid & (longitude > 180) else longitude
        cosines[i] = _compute_sine(90 - abs(latitude)) if is_valid else np.nan
    return coordinates, cosines


@kernel
def _compute_unit_vectors(coordinates: Array, cosines: Array, latitude_axis: int) -> Array:
    """Return float64 `(row_count, 3)`, from the results of `_normalize_coordinates`."""
    vectors = np.empty((len(coordinates), 3))
    for i in range(len(coordinates)):
        longitude = coordinates[i, 1 - latitude_axis]
        magnitude = abs(longitude)
        vectors[i, 0] = cosines[i] * _compute_sine(90 - magnitude)
        vectors[i, 1] = cosines[i] * math.copysign(_compute_sine(min(magnitude, 180 - magnitude)), longitude)
        vectors[i, 2] = _compute_sine(coordinates[i, latitude_axis])
    return vectors


@kernel
def _compute_distances(
    left: Array,
    left_cosines: Array,
    right: Array,
    right_cosines: Array,
    left_indices: Array,
    right_indices: Array,
    latitude_axis: int,
    sphere_radius: float,
) -> Array:
    """Return float64 `(pair_count,)`. Each side's two arrays are the results of `_normalize_coordinates`."""
    # The gathers and branches have loops of their own, so that the loops with a series are vectorised.
    pair_count = len(left_indices)
    latitude_deltas, longitude_deltas = np.empty(pair_count), np.empty(pair_count)
    cosine_products = np.empty(pair_count)
    latitude, longitude = np.uint32(latitude_axis), np.uint32(1 - latitude_axis)
    for pair in range(pair_count):
        i, j = np.uint32(left_indices[pair]), np.uint32(right_indices[pair])
        west, east = min(left[i, longitude], right[j, longitude]), max(left[i, longitude], right[j, longitude])
        latitude_deltas[pair], longitude_deltas[pair] = (
            left[i, latitude] - right[j, latitude],
            min(east - west, (180 - east) + (180 + west)),
        )
        cosine_products[pair] = left_cosines[i] * right_cosines[j]

    haversines, distances = np.empty(pair_count), np.empty(pair_count)
    for pair in range(pair_count):
        haversines[pair] = (
            _compute_sine(latitude_deltas[pair] / 2) ** 2
            + cosine_products[pair] * _compute_sine(longitude_deltas[pair] / 2) ** 2
        )
    for pair in range(pair_count):
        half_angle = _evaluate_odd_polynomial(_ARCSINE_COEFFICIENTS, math.sqrt(haversines[pair]))
        distances[pair] = 2 * sphere_radius * half_angle

    for pair in range(pair_count):
        if haversines[pair] > _MAX_SERIES_HAVERSINE:
            # The cosine comes from the distance to the antipode, near which 1 - sine^2 cancels.
            mean_latitude = (left[left_indices[pair], latitude] + right[right_indices[pair], latitude]) / 2
            cosine = math.sqrt(
                _compute_sine(mean_latitude) ** 2
                + cosine_products[pair] * _compute_sine(90 - longitude_deltas[pair] / 2) ** 2
            )
            sine = math.sqrt(haversines[pair])
            for _ in range(3):  # halve the angle until the series is accurate
                cosine = math.sqrt((1 + cosine) / 2)
                sine /= 2 * cosine
            distances[pair] = 16 * sphere_radius * _evaluate_odd_polynomial(_ARCSINE_COEFFICIENTS, sine)

    if sphere_radius == _DEGREES_PER_RADIAN:
        # Along a meridian or the equator the angle is a difference, so a grid's spacing is an inclusive radius.
        for pair in range(pair_count):
            if longitude_deltas[pair] == 0 or cosine_products[pair] == 0:
                distances[pair] = abs(latitude_deltas[pair])
            elif latitude_deltas[pair] == 0 and left[left_indices[pair], latitude] == 0:
                distances[pair] = longitude_deltas[pair]
    return distances


class GreatCircle(Space):
    """The base class of metrics on a sphere. A row's norm is the cosine of its latitude."""

    latitude_axis: ClassVar[int]
    sphere_radius: ClassVar[float]  # in the unit of the distances

    @override
    def check_dimensions(self, left: int | None, right: int | None) -> str | None:
        order = "a longitude and then a latitude" if self.latitude_axis else "a latitude and then a longitude"
        return None if {left, right} <= {2, None} else f"Under {self.name} a row is {order}."

    @override
    def get_max_distance(self, dimensions: int) -> float:
        return math.pi * self.sphere_radius

    @override
    def prepare_rows(self, values: Values, side: Side) -> Vectors:
        degrees = values if values.shape[1] == 2 else np.zeros((len(values), 2))  # an all-null column has no width
        degrees = make_read_only(degrees.astype(np.float64, copy=False))
        return Vectors(*_normalize_coordinates(degrees, self.latitude_axis)).to_read_only()

    @override
    def find_invalid_rows(self, vectors: Vectors, side: Side) -> Iterator[tuple[int, str]]:
        for index in self._find_invalid_norms(vectors.norms):
            row = vectors.values[index].tolist()
            latitude, longitude = row[self.latitude_axis], row[1 - self.latitude_axis]
            if not math.isfinite(latitude + longitude):
                yield index, "a coordinate is NaN or infinite"
            elif abs(latitude) <= 90:
                yield index, f"longitude {longitude!r} is not between -180 and 360 degrees"
            else:
                reason = f"latitude {latitude!r} is not between -90 and 90 degrees"
                if abs(longitude) <= 90 and -180 <= latitude <= 360:
                    first_axis = "Longitude" if self.latitude_axis else "Latitude"
                    reason += f"; are the columns swapped? {first_axis} comes first"
                yield index, reason

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        return _compute_distances(*left, *right, left_indices, right_indices, self.latitude_axis, self.sphere_radius)

    @override
    def embed(self, vectors: Vectors, side: Side) -> EmbeddedRows:
        unit_vectors = _compute_unit_vectors(*vectors.to_read_only(), self.latitude_axis)
        return EmbeddedRows(np.ones(len(unit_vectors)), values=unit_vectors)

    @override
    def compute_search_radius(self, distances: Array, norms: Array) -> Array:
        chords = 2 * np.sin(np.minimum(distances / (2 * self.sphere_radius), np.pi / 2))
        return np.asarray(chords * (1 + RADIUS_MARGIN) + _UNIT_VECTOR_ERROR)


class Haversine(GreatCircle):
    """Metres on the Earth, between (latitude, longitude) rows."""

    name = "haversine"
    input_type = "places"
    latitude_axis = 0
    sphere_radius = EARTH_RADIUS
    absolute_error = 1e-6
    units: ClassVar[dict[str, float]] = {
        "mm": 0.001, "cm": 0.01, "m": 1, "km": 1000, "ft": 0.3048, "yd": 0.9144, "mi": 1609.344, "nmi": 1852,
    }  # fmt: skip


class Angular(GreatCircle):
    """Degrees of arc, between (longitude, latitude) rows such as (ra, dec)."""

    name = "angular"
    input_type = "angles"
    latitude_axis = 1
    sphere_radius = _DEGREES_PER_RADIAN
    returns_angles = True
    absolute_error = 1e-11
    # As decimals, whose 28 digits make "3600arcsec" exactly 1.
    units: ClassVar[dict[str, Any]] = {
        "deg": 1,
        "arcmin": Decimal(1) / 60,
        "arcsec": Decimal(1) / 3600,
        "mas": Decimal(1) / 3_600_000,
        "rad": _DEGREES_PER_RADIAN,
    }
