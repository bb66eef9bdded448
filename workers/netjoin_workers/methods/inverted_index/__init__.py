"""The method "postings": an exact join of sets or sparse vectors through an inverted index."""

from dataclasses import dataclass
from typing import override

import numpy as np

from netjoin_workers.core.batching import split_by_weight
from netjoin_workers.jit import Array, make_read_only
from netjoin_workers.methods.base import MethodTraits
from netjoin_workers.methods.inverted_index.index import ForwardIndex, InvertedIndex, assign_term_ids
from netjoin_workers.methods.inverted_index.search import SearchState, SearchWorkspace, search_postings
from netjoin_workers.methods.local import LocalMethod
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.spaces.base import Space
from netjoin_workers.spaces.sparse import TermSpace

_ITEMS_PER_BATCH = 1 << 17  # trades memory against per-call overhead
_MAX_SHARD_ROWS = 250_000  # bounds prune few shards, and each shard adds a cost per query


def split_query_batches(join: LocalJoin, query_indices: Array) -> list[Array]:
    """Split `query_indices` into int32 batches of about _ITEMS_PER_BATCH items."""
    lengths = join.queries.points.vectors.values.lengths[query_indices]
    return [query_indices[part].astype(np.int32) for part in split_by_weight(lengths + 1, _ITEMS_PER_BATCH)]


@dataclass(frozen=True)
class Postings(LocalMethod):
    """Term-at-a-time search of each shard's inverted index, with suffix-norm pruning."""

    name = "postings"

    @property
    @override
    def traits(self) -> MethodTraits:
        return super().traits._replace(max_shard_rows=_MAX_SHARD_ROWS)

    @override
    def supports_space(self, space: Space) -> bool:
        return isinstance(space, TermSpace)

    @override
    def estimate_index_bytes(self, rows: int, dimensions: int) -> float:
        return rows * (48 * dimensions + 32)  # the worst case: no term is shared

    @override
    def search_shard_exact(self, join: LocalJoin, query_indices: Array) -> None:
        space, predicates = join.space, join.predicates
        assert isinstance(space, TermSpace)
        index = join.get_or_build_index("postings", InvertedIndex.build)
        queries = join.queries.points
        for batch in split_query_batches(join, query_indices):
            vectors = queries.vectors.take(batch).to_read_only()
            values, norms = vectors
            keys = make_read_only(queries.keys[batch])
            indices, weights = space.compute_term_weights(vectors, space.compute_scales(norms))
            groups = predicates.hash_groups(keys)
            terms = assign_term_ids(index.slots, index.keys, indices, values.starts, groups, False)
            sort_prefixes = np.repeat(np.arange(len(batch)) << 32, values.lengths)
            search = SearchState(
                queries=ForwardIndex(values.starts, terms, weights.astype(np.float32), norms, keys),
                sorted_terms=np.sort(sort_prefixes + terms) - sort_prefixes,
                min_scores=space.compute_min_scores(join.bounds[batch] / (1 + join.eps), norms, index.max_norm),
                group_ranges=np.column_stack([np.searchsorted(index.groups, groups, end) for end in ("left", "right")]),
                comparison_masks=predicates.comparison_masks,
                k=join.collector.k,
                by_dice=space.has_dice_factor,
                has_negative_weights=index.has_negative_weights or bool((weights < 0).any()),
            )
            workspace = SearchWorkspace.allocate(index, join.collector.k, values.lengths.max())
            next_query = 0
            while next_query < len(batch):
                next_query, pair_count, entry_count = search_postings(
                    index.lists, index.rows, index.point_order, search, workspace, next_query
                )
                join.counters.scored_pairs += entry_count
                join.push_candidates(batch.take(workspace.query_indices[:pair_count]), workspace.points[:pair_count])
