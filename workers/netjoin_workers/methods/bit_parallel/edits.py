"""The method "edits": Levenshtein distances from a query to 512 strings at once.

Adjacent cells of the dynamic programming (DP) table differ by -1, 0 or 1, so a cell costs eight operations on planes
(Myers' recurrence). The strings of a block are right-aligned, so all their tables end on one diagonal. Values never
decrease along it: a string is rejected once it exceeds the bound, and a block is abandoned once all are rejected. Only
the band that a path within the bound can reach is filled. Code points are compared by their low seven bits, which can
only lower a distance.
"""

from typing import override

import numpy as np

from netjoin_workers.core.ragged import Ragged
from netjoin_workers.jit import Array, ir_inline_jit, kernel
from netjoin_workers.jit.simd_bits import (
    LANES,
    WORDS,
    Plane,
    allocate_planes,
    broadcast_bit,
    count_set_bits,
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

_SYMBOL_BITS = 7
_ALPHABET_SIZE = 1 << _SYMBOL_BITS
_PLANES_PER_COLUMN = (
    _ALPHABET_SIZE + 1
)  # a match plane for each symbol, then the plane of the strings that have started
_CACHED_COLUMNS = 512  # later columns are rebuilt for each query
_MAX_UNFILTERED_STRINGS = 4  # this many exact distances cost less than rebuilding more columns
_CELLS_PER_WORD = 16  # DP cells filled here in the time that the exact distance takes for 64 cells of one pair
_MIN_SEGMENT_LENGTH = 4  # shorter segments match too many points
_MAX_SEGMENTS = 6  # a query's probes grow with the cube of the segment count
_LENGTH_OFFSET = 16  # blocks end where length + 16 reaches a power of two, so that short strings share blocks


@kernel
def _compute_keys(items: Array, starts: Array) -> Array:
    """Return int64 (row_count,) keys: each string's length, then its first symbols.

    `items` holds the code points, and `starts`, int64 (row_count + 1,), the strings' offsets.
    """
    keys = np.empty(len(starts) - 1, np.int64)
    for row in range(len(keys)):
        key = starts[row + 1] - starts[row]
        for offset in range(starts[row], starts[row] + SIZE_SHIFT // _SYMBOL_BITS):
            key = key << _SYMBOL_BITS | (items[offset] & _ALPHABET_SIZE - 1 if offset < starts[row + 1] else 0)
        keys[row] = key
    return keys


@ir_inline_jit
def _build_match_column(
    columns: Array, base: int, symbols: Array, string_offsets: Array, start: int, stop: int, offset_from_end: int
) -> None:
    """Write the match planes of strings [start, stop) to `columns[base : base + _PLANES_PER_COLUMN]`.

    The column holds the symbol `offset_from_end` positions before the end of each string.
    """
    for symbol in range(_ALPHABET_SIZE):
        store_plane(columns, base + symbol, broadcast_bit(0))
    for word in range(WORDS):
        started, bit = np.uint64(0), np.uint64(1)
        for string in range(start + 64 * word, min(start + 64 * word + 64, stop)):
            offset = string_offsets[np.uint64(string + 1)] - offset_from_end
            if offset >= string_offsets[np.uint64(string)]:
                columns[np.uint64(base + symbols[np.uint64(offset)]), word] |= bit
                started |= bit
            bit <<= np.uint64(1)
        columns[base + _ALPHABET_SIZE, word] = started


@ir_inline_jit
def _fill_column(
    columns: Array,
    base: int,
    text: Array,
    offset: int,
    vertical_deltas: Array,
    row: int,
    stop: int,
    horizontal_plus: Plane,
    horizontal_minus: Plane,
) -> tuple[Plane, Plane, Plane]:
    """Fill rows [row, stop) of one DP column, for the query at `text[offset]`.

    `horizontal_plus` and `horizontal_minus` are the horizontal delta of the cell above. Updates two planes of
    `vertical_deltas` per row: where the delta is not +1, and where it is -1. Returns the last row's horizontal delta,
    and the lanes in which its diagonal delta is 0.
    """
    diagonal_zero = broadcast_bit(0)
    while row < stop:
        not_vertical_plus = load_plane(vertical_deltas, 2 * row)
        vertical_minus = load_plane(vertical_deltas, 2 * row + 1)
        diagonal_zero = load_plane(columns, base + text[np.uint64(offset + row)]) | vertical_minus | horizontal_minus
        store_plane(vertical_deltas, 2 * row, ~horizontal_minus & (diagonal_zero | horizontal_plus))
        store_plane(vertical_deltas, 2 * row + 1, horizontal_plus & diagonal_zero)
        horizontal_plus = vertical_minus | (~diagonal_zero & not_vertical_plus)
        horizontal_minus = ~not_vertical_plus & diagonal_zero
        row += 1
    return horizontal_plus, horizontal_minus, diagonal_zero


@ir_inline_jit
def _count_surviving_lanes(scratch: Array, rejected: Plane) -> int:
    store_plane(scratch, 0, ~rejected)
    count = 0
    for word in range(WORDS):
        count += count_set_bits(scratch[0, word])
    return count


@kernel
def _scan_blocks(
    state: ScanState,
    starts: Array,
    min_lengths: Array,
    max_lengths: Array,
    symbols: Array,
    string_offsets: Array,
    columns: Array,
    vertical_deltas: Array,
) -> int:
    """Run the `ScanKernel` for Levenshtein distance. Writes `state.pairs`, and advances `state.work_items`.

    `starts`, `min_lengths` and `max_lengths` are fields of `BlockIndex`. `symbols`, uint8, and `string_offsets`, int64
    (point_count + 1,), hold the sorted points. `columns` and `vertical_deltas` are scratch planes.
    """
    work_items, text, text_starts, max_distances, counter_planes, survivors, pairs = state
    pair_count = 0
    cached_block = -1
    cached_count = 0
    for item in range(len(work_items)):
        block = work_items[item, 0]
        if block != cached_block:
            cached_block = block
            cached_count = 0
        start = starts[block]
        stop = starts[block + 1]
        width = max_lengths[block]
        write_padding_mask(survivors, stop - start)
        padding = load_plane(survivors, 0)
        for query in range(work_items[item, 1], work_items[item, 2]):
            offset = text_starts[query]
            length = text_starts[query + 1] - offset
            max_distance = min(max_distances[query], max(length, width))
            length_difference = width - length
            if -length_difference > max_distance or min_lengths[block] - length > max_distance:
                continue
            band_above = (max_distance - max(min_lengths[block] - length, -max_distance)) >> 1
            band_below = (max_distance + min(length_difference, max_distance)) >> 1
            digit_count = initialise_counters(counter_planes, max_distance + min(length_difference, 0), 0)
            rejected = padding
            band_stop = 0
            # Exact distances to a few strings cost less than a wide band.
            for column in range(0 if (stop - start) * length < _CELLS_PER_WORD * max_distance else width):
                base = min(column, _CACHED_COLUMNS) * _PLANES_PER_COLUMN
                diagonal = column - length_difference
                if column >= cached_count:
                    _build_match_column(columns, base, symbols, string_offsets, start, stop, width - column)
                    cached_count = min(column + 1, _CACHED_COLUMNS)
                while band_stop < min(diagonal + band_below + 1, length):
                    store_plane(vertical_deltas, 2 * band_stop, broadcast_bit(0))
                    store_plane(vertical_deltas, 2 * band_stop + 1, broadcast_bit(0))
                    band_stop += 1
                band_start = max(diagonal - band_above, 0)
                started = load_plane(columns, base + _ALPHABET_SIZE)
                horizontal_plus = broadcast_bit(1) if band_start else started
                horizontal_plus, horizontal_minus, diagonal_zero = _fill_column(
                    columns,
                    base,
                    text,
                    offset,
                    vertical_deltas,
                    band_start,
                    diagonal + 1,
                    horizontal_plus,
                    broadcast_bit(0),
                )
                rejected = rejected | increment_counters(
                    counter_planes, 0, digit_count, ~diagonal_zero if diagonal >= 0 else started
                )
                if is_full(rejected) or (
                    column >= _CACHED_COLUMNS and _count_surviving_lanes(survivors, rejected) <= _MAX_UNFILTERED_STRINGS
                ):
                    break
                _fill_column(
                    columns,
                    base,
                    text,
                    offset,
                    vertical_deltas,
                    max(diagonal + 1, 0),
                    band_stop,
                    horizontal_plus,
                    horizontal_minus,
                )
            if not is_full(rejected):
                store_plane(survivors, 0, ~rejected)
                pair_count = append_survivors(survivors, query, start, pairs, pair_count)
                if pair_count + LANES > pairs.shape[1]:
                    work_items[item, 1] = query + 1
                    return pair_count
        work_items[item, 1] = work_items[item, 2]
    return pair_count


@kernel
def _hash_segments(
    items: Array, starts: Array, max_length: int, segment_count: int, max_edits: int
) -> tuple[Array, Array]:
    """Hash every substring that can be a segment of a string within `max_edits` of each row.

    Some segment i is unchanged, with at most i edits before it and segment_count - 1 - i after it, which bounds its
    shift. `items` and `starts` are as in `_compute_keys`. Returns uint64 hashes, and their int64 offsets (row_count +
    1,).
    """
    max_hashes = (2 * max_edits + 1) * segment_count * (max_edits + 1)
    hashes = np.empty((len(starts) - 1) * max_hashes, np.uint64)
    hash_offsets = np.empty(len(starts), np.int64)
    prefixes = np.empty(max_length + 1, np.uint64)
    powers = np.empty(max_length + 1, np.uint64)
    hash_count = 0
    prefixes[0], powers[0], hash_offsets[0] = 0, 1, 0
    for offset in range(max_length):
        powers[offset + 1] = powers[offset] * HASH_MULTIPLIER
    for row in range(len(starts) - 1):
        length = starts[row + 1] - starts[row]
        for offset in range(length):
            prefixes[offset + 1] = prefixes[offset] * HASH_MULTIPLIER + items[starts[row] + offset]
        for other_length in range(max(length - max_edits, 0), length + max_edits + 1):
            for segment in range(segment_count):
                segment_start = other_length * segment // segment_count
                edits_before = min(segment, max_edits)
                edits_after = min(segment_count - 1 - segment, max_edits)
                segment_length = other_length * (segment + 1) // segment_count - segment_start
                salt = np.uint64(other_length * segment_count + segment) << np.uint64(32)
                end_aligned_start = segment_start + length - other_length
                min_offset = max(segment_start - edits_before, end_aligned_start - edits_after, 0)
                max_offset = min(segment_start + edits_before, end_aligned_start + edits_after, length - segment_length)
                for offset in range(min_offset, max_offset + 1):
                    hashes[hash_count] = (
                        prefixes[offset + segment_length] - prefixes[offset] * powers[segment_length] + salt
                    ) * HASH_MULTIPLIER
                    hash_count += 1
        hash_offsets[row + 1] = hash_count
    return hashes[:hash_count], hash_offsets


def _to_symbols(text: Ragged) -> Ragged:
    return Ragged(text.items.astype(np.uint8) & (_ALPHABET_SIZE - 1), text.starts)


class Edits(BitSlicedMethod):
    """The bit-sliced scan for `levenshtein`. A row's size is its length."""

    name = "edits"

    @override
    def supports_space(self, space: Space) -> bool:
        return space.name == "levenshtein"

    @override
    def compute_keys(self, space: Space, vectors: Vectors) -> Array:
        return _compute_keys(vectors.values.items, vectors.values.starts)

    @override
    def find_block_boundaries(self, sizes: Array) -> Array:
        """Separate strings of very different lengths, because a block costs as much as its longest string."""
        return np.asarray(np.diff(np.frexp(sizes + _LENGTH_OFFSET)[1]) != 0)

    @override
    def prepare_points(self, space: Space, vectors: Vectors, order: Array) -> Ragged:
        return _to_symbols(vectors.values)[order]

    @override
    def extract_features(self, space: Space, vectors: Vectors) -> Ragged:
        return _to_symbols(vectors.values)

    @override
    def get_max_segments(self, space: Space, vectors: Vectors) -> int:
        return min(int(vectors.norms.mean() / _MIN_SEGMENT_LENGTH), _MAX_SEGMENTS)

    @override
    def hash_segments(self, space: Space, vectors: Vectors, segment_count: int, is_query: bool) -> Ragged:
        text = vectors.values
        max_length = int(vectors.norms.max())
        return Ragged(
            *_hash_segments(text.items, text.starts, max_length, segment_count, segment_count - 1 if is_query else 0)
        )

    @override
    def create_kernel(self, space: Space, queries: Vectors, blocks: BlockIndex) -> ScanKernel:
        columns = allocate_planes((min(int(blocks.max_sizes.max()), _CACHED_COLUMNS) + 1) * _PLANES_PER_COLUMN)
        vertical_deltas = allocate_planes(2 * int(queries.norms.max()))
        text = blocks.point_data
        return lambda state: _scan_blocks(
            state, blocks.starts, blocks.min_sizes, blocks.max_sizes, text.items, text.starts, columns, vertical_deltas
        )
