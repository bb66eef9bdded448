"""Choose the scale of a shard's codes, and cache them with the shard for later batches of queries."""

import math
from typing import NamedTuple

import numpy as np

from netjoin_workers.backends.cpu.codec import Codec, PackedPoints
from netjoin_workers.backends.cpu.microkernel import PANEL_LANES
from netjoin_workers.jit import Array
from netjoin_workers.shards.shard import Shard, sort_by_cell_and_rank

_REUSABLE_SCALE_MARGIN = 1.45  # reusable codes cover this multiple of the shard's own range
_SCALES_PER_DOUBLING = 4
_MAX_BYTES_PER_COORDINATE = 6  # one float32 packing and two 8-bit ones, or six 8-bit ones
_OVERHEAD_COORDINATES = 8  # an allowance for each slot's norms and point index


class ShardCodes(NamedTuple):
    packed: PackedPoints
    scale: float
    point_order: Array  # int32: the index of the point in each slot


def _choose_scale(shard: Shard, codec: Codec, queries: Array, width: int, prefer_reuse: bool) -> float:
    """Return a scale that suits `queries`, rounded down to a geometric grid so that cached codes can be reused."""
    sample = shard.sample_coordinates
    scale = codec.choose_scale(queries, sample[:, :width])
    if not prefer_reuse:
        return float(2 ** (math.floor(math.log2(scale) * _SCALES_PER_DOUBLING) / _SCALES_PER_DOUBLING))
    max_scale = shard.cache.get_or_build_index(
        (codec.name, "max_scale"), lambda: codec.choose_scale(sample, sample) / _REUSABLE_SCALE_MARGIN
    )
    return float(max_scale / 2 ** max(math.ceil(math.log2(max_scale / scale)), 0))


def get_or_pack_codes(
    shard: Shard, codec: Codec, queries: Array, checkpoints: Array, prefer_reuse: bool, point_ranks: Array | None
) -> ShardCodes:
    """Return the shard's codes at a scale that suits `queries`, with each cell in descending `point_ranks`."""
    width = checkpoints[-1]
    scale = _choose_scale(shard, codec, queries, width, prefer_reuse)
    key = codec.name, scale, len(checkpoints), None if point_ranks is None else hash(point_ranks.tobytes())
    codes = shard.cache.get_codes(key, ShardCodes)
    if codes is None:
        if point_ranks is None:
            point_order = np.arange(len(shard.cells))[shard.cell_order]
        else:
            point_order = sort_by_cell_and_rank(shard.cells, point_ranks)
        packed = codec.pack_points(shard.coordinates[:, :width], point_order, shard.cell_starts, checkpoints, scale)
        codes = ShardCodes(packed, scale, point_order.astype(np.int32))
        # Skewed queries can ask for any number of scales, so the codes have a budget.
        slot_count = len(shard.cells) + PANEL_LANES * len(shard.cell_starts)  # a cell's last panel is padded
        max_bytes = _MAX_BYTES_PER_COORDINATE * slot_count * (shard.transform.width + _OVERHEAD_COORDINATES)
        shard.cache.add_codes(key, codes, max_bytes)
    shard.release_coordinates()
    return codes
