"""A shard's inverted index: for each term, the points that contain it."""

from typing import NamedTuple

import numpy as np

from netjoin_workers.core.ragged import compute_offsets
from netjoin_workers.jit import Array, kernel, make_read_only
from netjoin_workers.shards.shard import Shard
from netjoin_workers.spaces.sparse import TermSpace, hash_uint64


@kernel
def assign_term_ids(
    slots: Array, keys: Array, indices: Array, starts: Array, groups: Array, should_insert: bool
) -> Array:
    """Return each item's term id, int32 (item_count,), or -1 if it is unknown. A term is an (index, group) pair.

    `indices` is int64 (item_count,), `starts` int64 (row_count + 1,), and `groups` uint64 (row_count,). `slots`, int32,
    is a linear-probing table of term ids, and `keys`, uint64 (max_terms, 2), holds each term's pair. If
    `should_insert`, the table must be empty, and both are written.
    """
    terms = np.empty(len(indices), np.int32)
    mask = np.uint64(len(slots) - 1)
    term_count = 0
    for row in range(len(groups)):
        for offset in range(starts[row], starts[row + 1]):
            index = np.uint64(indices[offset])
            group = groups[row]
            slot = hash_uint64(index + group) & mask
            while slots[slot] >= 0 and (keys[slots[slot], 0] != index or keys[slots[slot], 1] != group):
                slot = (slot + np.uint64(1)) & mask
            if should_insert and slots[slot] < 0:
                slots[slot] = term_count
                keys[term_count, 0] = index
                keys[term_count, 1] = group
                term_count += 1
            terms[offset] = slots[slot]
    return terms


@kernel
def _compute_suffix_norms(points: Array, weights: Array, squares: Array) -> Array:
    """Return each entry's suffix norm, float32 (entry_count,), rounded up.

    `points`, uint32, and `weights`, float32, are sorted by term. `squares` is zeroed float64 (point_count,) scratch.
    """
    suffix_norms = np.empty(len(points), np.float32)
    for offset in range(len(points) - 1, -1, -1):
        squares[points[offset]] += np.float64(weights[offset]) ** 2
        suffix_norms[offset] = np.sqrt(squares[points[offset]]) * (1 + 1e-6) + 1e-30
    return suffix_norms


def _create_hash_table(term_count: int) -> Array:
    """Return empty slots for `term_count` terms, at a load factor below 1/2."""
    return np.full(2 << int(term_count).bit_length(), -1, np.int32)


class PostingLists(NamedTuple):
    """Term t has the entries `starts[t] : starts[t + 1]`, by descending suffix norm. Rarer terms have lower ids."""

    starts: Array  # int64 (term_count + 1,)
    points: Array  # uint32 (entry_count,)
    weights: Array  # float32 (entry_count,)
    suffix_norms: (
        Array  # float32 (entry_count,): the norm of the point's weights for this and all later terms, rounded up
    )


class ForwardIndex(NamedTuple):
    """Each row's terms and weights, in CSR form."""

    starts: Array  # int64 (row_count + 1,)
    terms: Array  # int32 (item_count,)
    weights: Array  # float32 (item_count,)
    norms: Array  # float64 (row_count,)
    keys: Array  # the predicates' keys, one row each


class InvertedIndex(NamedTuple):
    """The vocabulary, posting lists and forward index of one shard."""

    slots: Array  # this and `keys` are the hash table of `assign_term_ids`
    keys: Array
    lists: PostingLists
    rows: ForwardIndex
    point_order: Array  # int64 (point_count,): the points, sorted by group and then by first row id
    groups: Array  # uint64 (point_count,), in that order
    max_norm: float
    has_negative_weights: bool

    @classmethod
    def build(cls, shard: Shard) -> InvertedIndex:
        space = shard.transform.embedding.space
        assert isinstance(space, TermSpace)
        points = shard.points
        values, norms = points.vectors
        groups = shard.transform.predicates.hash_groups(points.keys)
        max_norm = float(norms.max())
        indices, weights = space.compute_term_weights(points.vectors, space.compute_scales(norms, max_norm))
        keys = np.empty((len(indices), 2), np.uint64)
        terms = assign_term_ids(_create_hash_table(len(indices)), keys, indices, values.starts, groups, True)

        # Renumber the terms by ascending frequency, in a hash table sized for the vocabulary.
        frequencies = np.bincount(terms)
        by_frequency = np.argsort(frequencies, kind="stable")
        slots = _create_hash_table(len(by_frequency))
        keys = keys[by_frequency]
        term_indices = make_read_only(keys[:, 0].view(np.int64))
        term_starts = make_read_only(np.arange(len(keys) + 1))
        ranks = np.empty(len(by_frequency), np.int32)
        ranks[by_frequency] = assign_term_ids(slots, keys, term_indices, term_starts, keys[:, 1].copy(), True)
        rows = ForwardIndex(values.starts, ranks[terms], weights.astype(np.float32), norms, points.keys)

        # Sort the items by term, then by descending suffix norm. Positive floats order as their bits do.
        by_term = np.sort(rows.terms.astype(np.int64) << 32 | np.arange(len(terms)))
        items = by_term & 0xFFFFFFFF
        point_indices = np.arange(len(points), dtype=np.uint32).repeat(values.lengths).take(items)
        weights = rows.weights.take(items)
        suffix_norms = _compute_suffix_norms(point_indices, weights, np.zeros(len(points)))
        order = np.argsort(by_term - items - suffix_norms.view(np.int32))
        list_starts = compute_offsets(frequencies[by_frequency])
        lists = PostingLists(list_starts, point_indices.take(order), weights.take(order), suffix_norms.take(order))
        point_order = np.lexsort((points.row_ids[points.starts[:-1]], groups))
        return cls(slots, keys, lists, rows, point_order, groups[point_order], max_norm, bool((weights < 0).any()))
