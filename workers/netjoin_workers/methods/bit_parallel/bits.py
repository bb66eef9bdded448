"""The method "bits": Hamming distances from a query to 512 points at once.

If a point lacks m of the query's set bits, their distance is 2 m + (the point's popcount - the query's). The second
term is nearly constant in a block, so only the planes of the query's set bits are read. They pass through carry-save
adders eight at a time, and a block is abandoned once all of its points exceed the bound.
"""

from typing import override

import numpy as np

from netjoin_workers.core.ragged import Ragged, compute_offsets
from netjoin_workers.jit import Array, ir_inline_jit, kernel
from netjoin_workers.jit.intrinsics import count_trailing_zeros
from netjoin_workers.jit.simd_bits import (
    LANES,
    WORDS,
    Plane,
    allocate_planes,
    increment_counters,
    initialise_counters,
    is_full,
    load_plane,
    store_plane,
)
from netjoin_workers.methods.bit_parallel import (
    SIZE_SHIFT,
    BitSlicedMethod,
    BlockIndex,
    ScanKernel,
    ScanState,
    append_survivors,
    write_padding_mask,
)
from netjoin_workers.methods.bit_parallel.segments import HASH_MULTIPLIER
from netjoin_workers.spaces.base import Space, Vectors
from netjoin_workers.spaces.hamming import Hamming, count_bits

_PLANES_PER_STEP = 8  # the inputs of the carry-save adder tree in `_scan_blocks`
# Shorter segments match too many points, and more segments need too many probes.
_MIN_SEGMENT_BITS = 10
_MIN_SEGMENT_POSITIONS = 2
_MAX_SEGMENTS = 32


@kernel
def _transpose_to_planes(words: Array, order: Array, planes: Array) -> None:
    """Transpose `words[order]`, uint64 (point_count, word_count), into bit planes.

    Writes `planes`, uint64 (block_count * (64 * word_count + 1), WORDS). Each block has a zero plane, and then, for
    each bit, the plane of the points that lack it.
    """
    planes_per_block = 64 * words.shape[1] + 1
    for block in range(len(planes) // planes_per_block):
        for lane in range(WORDS):
            planes[block * planes_per_block, lane] = 0
        for word in range(words.shape[1]):
            base = block * planes_per_block + 1 + 64 * word
            for lane in range(LANES):
                planes[base + (lane & 63), lane >> 6] = ~words[order[min(block * LANES + lane, len(order) - 1)], word]
            shift = 32
            mask = np.uint64(0xFFFFFFFF)
            while shift:  # transposes each square of 64 x 64 bits
                for row in range(64):
                    for lane in range(0 if row & shift else WORDS):
                        low = np.uint64(base + row)
                        high = np.uint64(base + row + shift)
                        change = (planes[low, lane] >> np.uint64(shift) ^ planes[high, lane]) & mask
                        planes[low, lane] ^= change << np.uint64(shift)
                        planes[high, lane] ^= change
                shift >>= 1
                mask ^= mask << np.uint64(shift)


@kernel
def _list_set_bits(words: Array, starts: Array, features: Array) -> None:
    """Write each row's popcount, then the plane index of each set bit, from `features[starts[row]]` on.

    `words` is uint64 (row_count, word_count), `starts` int64 (row_count + 1,), and `features` a zeroed uint32 array.
    """
    for row in range(len(words)):
        offset = starts[row] + 1
        for word in range(words.shape[1]):
            bits = words[row, word]
            while bits:
                features[offset] = 1 + 64 * word + count_trailing_zeros(bits)
                bits &= bits - np.uint64(1)
                offset += 1
        features[starts[row]] = offset - starts[row] - 1


@kernel
def _hash_segments(words: Array, edges: Array, hashes: Array) -> None:
    """Hash the bit ranges between `edges`, int64 (segment_count + 1,), of `words`, uint64 (row_count, word_count).

    Writes `hashes`, uint64 (row_count, segment_count).
    """
    for row in range(len(words)):
        for segment in range(len(edges) - 1):
            hash_value = np.uint64(segment + 1) * HASH_MULTIPLIER
            offset = edges[segment]
            while offset < edges[segment + 1]:
                bit_count = min(edges[segment + 1] - offset, 32 - (offset & 31))
                bits = words[row, offset >> 6] >> np.uint64(offset & 63) & np.uint64((1 << bit_count) - 1)
                hash_value = (hash_value ^ hash_value >> np.uint64(32) ^ bits) * HASH_MULTIPLIER
                offset += bit_count
            hashes[row, segment] = hash_value


@ir_inline_jit
def _add_carry_save(digit: Plane, a: Plane, b: Plane) -> tuple[Plane, Plane]:
    """Return the sum and the carry of a full adder."""
    parity = a ^ b
    return parity ^ digit, (a & b) | (parity & digit)


@ir_inline_jit
def _add_two_planes(ones: Plane, planes: Array, base: int, features: Array, offset: int) -> tuple[Plane, Plane]:
    first = features[np.uint64(offset)]
    second = features[np.uint64(offset + 1)]
    return _add_carry_save(ones, load_plane(planes, base + first), load_plane(planes, base + second))


@kernel
def _scan_blocks(
    state: ScanState, starts: Array, min_sizes: Array, max_sizes: Array, planes: Array, bits_per_mismatch: int
) -> int:
    """Run the `ScanKernel` for Hamming distance. Writes `state.pairs`, and advances `state.work_items`.

    `starts`, `min_sizes` and `max_sizes` are fields of `BlockIndex`, and `planes` comes from `_transpose_to_planes`.
    """
    work_items, features, feature_starts, max_distances, counter_planes, survivors, pairs = state
    pair_count = 0
    for item in range(len(work_items)):
        block = work_items[item, 0]
        base = block * (len(planes) // len(min_sizes))
        write_padding_mask(survivors, starts[block + 1] - starts[block])
        padding = load_plane(survivors, 0)
        for query in range(work_items[item, 1], work_items[item, 2]):
            offset = feature_starts[query] + 1
            stop = feature_starts[query + 1]
            max_distance = max_distances[query] * bits_per_mismatch
            size = features[offset - 1]
            if size - max_sizes[block] > max_distance or min_sizes[block] - size > max_distance:
                continue
            digit_count = initialise_counters(
                counter_planes, min((max_distance + size - min_sizes[block]) >> 1, size), 3
            )
            rejected = padding
            ones = load_plane(counter_planes, 0)
            twos = load_plane(counter_planes, 1)
            fours = load_plane(counter_planes, 2)
            while offset < stop and not is_full(rejected):
                ones, carry_a = _add_two_planes(ones, planes, base, features, offset)
                ones, carry_b = _add_two_planes(ones, planes, base, features, offset + 2)
                twos, fours_a = _add_carry_save(twos, carry_a, carry_b)
                ones, carry_a = _add_two_planes(ones, planes, base, features, offset + 4)
                ones, carry_b = _add_two_planes(ones, planes, base, features, offset + 6)
                twos, fours_b = _add_carry_save(twos, carry_a, carry_b)
                fours, eights = _add_carry_save(fours, fours_a, fours_b)
                rejected = rejected | increment_counters(counter_planes, 3, digit_count, eights)
                offset += _PLANES_PER_STEP
            if not is_full(rejected):
                store_plane(survivors, 0, ~rejected)
                pair_count = append_survivors(survivors, query, starts[block], pairs, pair_count)
                if pair_count + LANES > pairs.shape[1]:
                    work_items[item, 1] = query + 1
                    return pair_count
        work_items[item, 1] = work_items[item, 2]
    return pair_count


class Bits(BitSlicedMethod):
    """The bit-sliced scan for `hamming`. A row's size is the popcount of its signature."""

    name = "bits"

    @override
    def supports_space(self, space: Space) -> bool:
        return isinstance(space, Hamming)

    @override
    def compute_keys(self, space: Hamming, vectors: Vectors) -> Array:
        sizes = vectors.norms if space.bits else np.full(len(vectors.norms), vectors.values.shape[1])
        return np.asarray(sizes.astype(np.int64) << SIZE_SHIFT)

    @override
    def find_block_boundaries(self, sizes: Array) -> Array:
        return np.zeros(len(sizes) - 1, bool)

    @override
    def prepare_points(self, space: Hamming, vectors: Vectors, order: Array) -> Array:
        words = space.compute_signatures(vectors.values)
        block_count = -(-len(order) // LANES)
        planes = allocate_planes(block_count * (64 * words.shape[1] + 1))
        _transpose_to_planes(words, order, planes)
        return planes

    @override
    def extract_features(self, space: Hamming, vectors: Vectors) -> Ragged:
        """Return each row's popcount and plane indices, padded with the zero plane to a multiple of
        _PLANES_PER_STEP.
        """
        words = space.compute_signatures(vectors.values)
        starts = compute_offsets(-(-count_bits(words) // _PLANES_PER_STEP) * _PLANES_PER_STEP + 1)
        features = np.zeros(starts[-1], np.uint32)
        _list_set_bits(words, starts, features)
        return Ragged(features, starts)

    @override
    def get_max_segments(self, space: Hamming, vectors: Vectors) -> int:
        width: int = vectors.values.shape[1]
        return min(8 * width // _MIN_SEGMENT_BITS if space.bits else width // _MIN_SEGMENT_POSITIONS, _MAX_SEGMENTS)

    @override
    def hash_segments(self, space: Hamming, vectors: Vectors, segment_count: int, is_query: bool) -> Ragged:
        scaled_edges = np.arange(segment_count + 1) * vectors.values.shape[1]
        hashes = np.empty((len(vectors.norms), segment_count), np.uint64)
        _hash_segments(
            space.compute_signatures(vectors.values),
            8 * scaled_edges // segment_count if space.bits else scaled_edges // segment_count * 32,
            hashes,
        )
        return Ragged(hashes.ravel(), np.arange(len(hashes) + 1) * segment_count)

    @override
    def create_kernel(self, space: Hamming, queries: Vectors, blocks: BlockIndex) -> ScanKernel:
        bits_per_mismatch = 1 if space.bits else 2
        return lambda state: _scan_blocks(
            state, blocks.starts, blocks.min_sizes, blocks.max_sizes, blocks.point_data, bits_per_mismatch
        )
