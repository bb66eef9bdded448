"""The interface of a codec. Each worker encodes coordinates for its own processor, and codes are never stored.

A score is half the squared distance between two codes. A slot is a point's position in the packed order.
"""

from typing import NamedTuple, Protocol

from netjoin_workers.jit import Array


class PackedPoints(NamedTuple):
    """The codes of a shard's points, cell by cell."""

    codes: Array  # 8-bit: (panel_count, word_count, PANEL_LANES); float32: (point_count, width + 2)
    cell_starts: Array  # int64 (cell_count + 1,), in slots
    panel_starts: Array  # int64 (cell_count + 1,), in panels
    checkpoint_ends: Array  # int64 (checkpoint_count,), in words
    max_error: float  # the largest quantisation error of a point, in code units


class EncodedQueries(NamedTuple):
    codes: Array  # uint32 or float32 (query_count, word_count)
    errors: Array  # (query_count,), for `compute_thresholds`


class Hits(NamedTuple):
    """Buffers for the pairs whose scores passed their thresholds."""

    query_indices: Array  # int32
    slots: Array  # int32
    scores: Array  # float32


class Codec(Protocol):
    name: str

    def choose_scale(self, queries: Array, points: Array) -> float:
        """Return code units per coordinate unit. Any scale is correct; a good one gives few false positives."""

    def pack_points(
        self, points: Array, point_order: Array, cell_starts: Array, checkpoints: Array, scale: float
    ) -> PackedPoints:
        """Encode points[point_order]. `checkpoints` are the dimensions after which a scan may exit early."""

    def encode_queries(self, queries: Array, checkpoints: Array, scale: float) -> EncodedQueries: ...

    def compute_thresholds(self, radii: Array, errors: Array, packed: PackedPoints) -> Array:
        """Return the highest score that a point within `radii` code units of each query can have."""

    def find_unrepresentable(self, queries: Array, scale: float) -> Array:
        """Return a mask of the queries so far outside the codes' range that nearly every point would pass."""

    def estimate_rounding_bias(self, width: int) -> float:
        """Return the mean amount that quantisation adds to a score."""
