"""The scan's approximate search: probe the cells near each query, keep the lowest keys, and rerank those exactly.

Keys and cell costs are half squared distances between coordinates, so they are comparable across shards.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from netjoin_workers import backends
from netjoin_workers.backends.base import MAX_KEY, CandidateLists, Precision, QueryBatch
from netjoin_workers.core.ragged import Ragged, compute_offsets
from netjoin_workers.geometry.bounds import compute_half_norms, compute_products, find_nearest_centres
from netjoin_workers.jit import Array
from netjoin_workers.methods.base import CELL_DTYPE, ForwardedQueries, SearchParameters
from netjoin_workers.methods.local_join import LocalJoin, ShardSource, WorkCounters
from netjoin_workers.methods.scan.probe_selection import ProbeSelector, ProposedProbes
from netjoin_workers.shards.cache import count_bytes
from netjoin_workers.shards.probe_lists import ProbeLists, group_queries_by_cell
from netjoin_workers.shards.query_block import NO_PRIMARY_SHARD, QueryBlock
from netjoin_workers.topk.topk import TopK

_SHARD_RADIUS_SCALE = 0.26  # the fraction of the k-th distance within which probe_factor=1 considers other shards
_MIN_NEARBY_SHARDS = 128  # a query considers this many shards, or two fifths of all shards if that is more
_KEY_PER_SQUARED_RADIUS = 0.6  # above 0.5, because keys are estimates
_KEY_PER_PRIMARY_COST = 6  # estimates the k-th key if predicates leave fewer than k rows in the primary cell

# A candidate list has k + oversampling * (k + _OVERSAMPLING_OFFSET) entries. The variance that the projection
# discards perturbs the order of the keys, as quantisation does.
_QUANTIZATION_OVERSAMPLING = 0.2
_PROJECTION_OVERSAMPLING = 1.8
_OVERSAMPLING_OFFSET = 5

# Workspace for each item, including its temporary copies.
_BYTES_PER_LIST_ENTRY = 32  # the entry, then its pair of indices and its exact distance
_BYTES_PER_PRODUCT = 8  # a query's product with a cell's centre, and a slot for the probe
_BYTES_PER_FORWARDED_CELL = 40
_BYTES_PER_FORWARDED_QUERY = 100


@dataclass
class _BlockSearch:
    """The search of one query block at one precision."""

    queries: QueryBlock
    shards: ShardSource
    precision: Precision
    search_parameters: SearchParameters
    top_k: TopK
    counters: WorkCounters
    max_keys: Array

    def __post_init__(self) -> None:
        k = self.top_k.k
        oversampling = self.search_parameters.refine_factor * (
            _QUANTIZATION_OVERSAMPLING + _PROJECTION_OVERSAMPLING * (1 - self.queries.transform.retained_variance)
        )
        list_length = k + math.ceil(oversampling * (k + _OVERSAMPLING_OFFSET))
        self._reserved_bytes = 0
        self._reserve_bytes(_BYTES_PER_LIST_ENTRY * list_length * len(self.queries))
        self._backend = backends.select_backend()
        self._candidate_lists: CandidateLists = self._backend.create_candidate_lists(
            self.max_keys, list_length, len(self.queries.shard_bounds)
        )
        self._needs_float32 = np.zeros(len(self.queries), bool)
        self._unranked_batches: dict[int, list[Array]] = {}  # by shard ID: the queries that have scanned it

    def _reserve_bytes(self, byte_count: int) -> None:
        """Account for arrays that live until the search ends. Raises WorkspaceExceededError."""
        self._reserved_bytes += byte_count
        self.queries.check_workspace(self._reserved_bytes)

    def _compute_products(self, centres: Array, coordinates: Array) -> Array:
        self.queries.check_workspace(self._reserved_bytes + _BYTES_PER_PRODUCT * len(centres) * len(coordinates))
        return compute_products(centres, coordinates)

    def _scan_shard(self, shard_id: int, query_indices: Array, coordinates: Array, probe_lists: ProbeLists) -> None:
        """Add to the queries' candidate lists. `probe_lists` holds indices into `query_indices`."""
        shard = self.shards.load_shard(shard_id)
        transform = self.queries.transform
        if (
            shard.effective_width < transform.width
            and self.precision is not Precision.FLOAT32
            and transform.find_effective_width(coordinates) <= shard.effective_width
        ):
            coordinates = coordinates[:, : shard.effective_width].copy()
        prepared = self._backend.prepare_shard(shard, coordinates, self.precision, prefer_reuse=True)
        batch = QueryBatch(coordinates, probe_lists, transform.predicates, self.queries.points.keys[query_indices])
        self._needs_float32[query_indices] |= self._backend.search_top_k(
            prepared, batch, self._candidate_lists, query_indices, shard_id
        )
        self._unranked_batches.setdefault(shard_id, []).append(query_indices)
        self.counters.scored_pairs += probe_lists.count_pairs(shard.cell_starts)
        if not self.shards.fits_in_cache:
            self._rerank_candidates()

    def _scan_probes(self, shard_id: int, probe_lists: ProbeLists) -> None:
        """Scan a shard for `probe_lists` that hold query indices of the block."""
        is_probing = np.zeros(len(self.queries), bool)
        is_probing[probe_lists.query_indices] = True
        if len(query_indices := np.flatnonzero(is_probing)):
            batch_indices = (np.cumsum(is_probing, dtype=np.int32) - 1).take(probe_lists.query_indices)
            coordinates = self.queries.get_shard_coordinates(shard_id, query_indices)
            self._scan_shard(shard_id, query_indices, coordinates, ProbeLists(probe_lists.starts, batch_indices))

    def _rerank_candidates(self) -> None:
        """Push the candidates to `top_k`. The later this runs, the fewer exact distances are wasted."""
        for shard_id, batches in reversed(self._unranked_batches.items()):
            join = LocalJoin(self.queries, shard_id, self.shards, self.top_k, self.counters)
            for query_indices in batches:
                join.push_candidates(*self._candidate_lists.take_pairs(query_indices, shard_id, len(join.shard.points)))
        self._unranked_batches.clear()

    def _scan_primary_cells(self) -> tuple[Array, Array]:
        """Scan each query's nearest cell in its primary shard, and return that cell and its cost."""
        cells = np.zeros(len(self.queries), np.int32)
        costs = np.zeros(len(self.queries), np.float32)
        for shard_id, query_indices in self.queries.group_by_primary_shard():
            coordinates = self.queries.get_shard_coordinates(shard_id, query_indices)
            centres, cell_costs = self.shards.load_centroids(shard_id)
            coarse_coordinates = coordinates[:, : centres.shape[1]]
            nearest, min_costs = find_nearest_centres(self._compute_products(centres, coarse_coordinates), cell_costs)
            cells[query_indices] = nearest
            costs[query_indices] = min_costs + compute_half_norms(coarse_coordinates)
            self._scan_shard(shard_id, query_indices, coordinates, group_queries_by_cell(nearest, len(centres)))
        return cells, costs

    def _route_queries(self, search_radii: Array) -> Iterator[tuple[int, Array]]:
        """Yield (shard ID, query indices) for the nearby shards in range, those with the most queries first."""
        max_shard_count = 0
        if np.any(self.search_parameters.probe_factor):
            max_shard_count = max(_MIN_NEARBY_SHARDS, 2 * len(self.queries.shard_bounds) // 5)
        has_primary_shard = self.queries.primary_shards != NO_PRIMARY_SHARD
        routes = []
        for shard_id, query_indices, _ in self.queries.find_nearby_candidate_shards(search_radii, max_shard_count):
            self._reserve_bytes(query_indices.nbytes)  # after routing, `_unranked_batches` takes at most as much
            if len(query_indices := query_indices[has_primary_shard[query_indices]]):
                routes.append((shard_id, query_indices))
        yield from sorted(routes, key=lambda route: -len(route[1]))

    def _propose_probes(
        self, selector: ProbeSelector, search_radii: Array, primary_cells: Array
    ) -> dict[int, dict[int, ProposedProbes]]:
        """Return the proposals by shard group and shard ID."""
        proposals: defaultdict[int, dict[int, ProposedProbes]] = defaultdict(dict)
        for shard_id, query_indices in self._route_queries(search_radii):
            centres, cell_costs = self.shards.load_centroids(shard_id)
            coordinates = self.queries.get_shard_coordinates(shard_id, query_indices, centres.shape[1])
            products = self._compute_products(centres, coordinates)
            primary_columns = np.flatnonzero(self.queries.primary_shards[query_indices] == shard_id)
            products[primary_cells[query_indices[primary_columns]], primary_columns] = -np.inf  # already scanned
            proposal = selector.propose_probes(query_indices, products, cell_costs, compute_half_norms(coordinates))
            self._reserve_bytes(count_bytes(proposal))
            proposals[self.queries.shard_bounds.shard_groups[shard_id]][shard_id] = proposal
        selector.update_cutoffs()
        return proposals

    def _select_group_queries(
        self, shard_group: int, selector: ProbeSelector, proposals: Iterable[ProposedProbes]
    ) -> Array:
        """Return a mask of the queries that search `shard_group`.

        Forwarding a query costs as much as dozens of cells, so it needs a cell that is well below its cutoff.
        """
        query_mask: Array = self.queries.shard_bounds.shard_groups[self.queries.primary_shards] == shard_group
        if not query_mask.all():
            for proposal in proposals:
                selector.mark_worth_forwarding(proposal, query_mask)
        return query_mask

    def search_local_shards(self) -> ForwardedQueries:
        primary_cells, primary_costs = self._scan_primary_cells()
        probe_factor = self.search_parameters.probe_factor
        kth_keys = self._candidate_lists.get_kth_keys(self.top_k.k)
        kth_keys = np.where(kth_keys < MAX_KEY, kth_keys, _KEY_PER_PRIMARY_COST * np.maximum(primary_costs, 0))
        selector = ProbeSelector(primary_costs, kth_keys * probe_factor)
        search_radii = np.sqrt(2 * kth_keys) * np.minimum(_SHARD_RADIUS_SCALE * probe_factor**0.25, 1)
        proposals_by_group = self._propose_probes(selector, search_radii, primary_cells)

        is_local = self.shards.local_mask
        forwarded_parts = []
        # Other groups come first, so that no scan is wasted if their forwarded queries exceed the workspace.
        for shard_group, proposals in sorted(proposals_by_group.items(), key=lambda item: is_local[[*item[1]]].any()):
            query_mask = self._select_group_queries(shard_group, selector, proposals.values())
            remote_probes = {
                shard_id: selector.accept_probes(proposals.pop(shard_id), query_mask)
                for shard_id in list(proposals)
                if not is_local[shard_id]
            }
            if remote_probes:
                cell_count = sum(len(probe_lists.query_indices) for probe_lists in remote_probes.values())
                query_count = int(query_mask.sum())
                self._reserve_bytes(_BYTES_PER_FORWARDED_CELL * cell_count + _BYTES_PER_FORWARDED_QUERY * query_count)
                forwarded_parts.append(_forward_probes(shard_group, remote_probes))
            for shard_id in list(proposals):
                self._scan_probes(shard_id, selector.accept_probes(proposals.pop(shard_id), query_mask))
        self._rerank_candidates()
        forwarded = ForwardedQueries.concatenate(forwarded_parts)
        return forwarded._replace(search_state=self._candidate_lists.get_max_keys(forwarded.query_indices))

    def search_cells(self, cells: Ragged) -> None:
        """Search the local ones among each query's `cells`, which are of CELL_DTYPE."""
        self._reserve_bytes(_BYTES_PER_FORWARDED_CELL * len(cells.items))
        probe_queries = np.repeat(np.arange(len(cells), dtype=np.int32), cells.lengths)
        probe_shards = cells.items["shard"].copy()
        is_local = self.shards.local_mask
        for shard_id in np.flatnonzero(np.bincount(probe_shards, minlength=len(is_local)) * is_local).tolist():
            probes = np.flatnonzero(probe_shards == shard_id)
            cell_count = self.shards.load_shard(shard_id).cell_count
            starts, order = group_queries_by_cell(cells.items["cell"][probes], cell_count)
            self._scan_probes(shard_id, ProbeLists(starts, probe_queries[probes[order]]))
        self._rerank_candidates()

    def create_float32_retry(self) -> tuple[Array, _BlockSearch] | None:
        """Return the queries whose candidate lists rounding errors dominated, and a float32 search for them."""
        query_indices = np.flatnonzero(self._needs_float32 & (self.top_k.bounds != 0))
        if not len(query_indices):
            return None
        probe_factors = np.broadcast_to(self.search_parameters.probe_factor, len(self.queries))[query_indices]
        return query_indices, _BlockSearch(
            self.queries.take(query_indices),
            self.shards,
            Precision.FLOAT32,
            self.search_parameters._replace(probe_factor=probe_factors),
            TopK(self.top_k.bounds[query_indices], self.top_k.k),
            self.counters,
            self.max_keys[query_indices],
        )


def _forward_probes(shard_group: int, probes_by_shard: dict[int, ProbeLists]) -> ForwardedQueries:
    """Transpose the probe lists of one group's shards into a list of cells for each query."""
    all_lists = probes_by_shard.values()
    probe_queries = np.concatenate([probe_lists.query_indices for probe_lists in all_lists])
    cells = np.empty(len(probe_queries), CELL_DTYPE)
    cells["shard"] = np.repeat(list(probes_by_shard), [len(probe_lists.query_indices) for probe_lists in all_lists])
    cells["cell"] = np.concatenate([np.repeat(np.arange(len(starts) - 1), np.diff(starts)) for starts, _ in all_lists])
    probe_counts = np.bincount(probe_queries)
    query_indices = np.flatnonzero(probe_counts)
    order = np.argsort(probe_queries.astype(np.min_scalar_type(len(probe_counts))), kind="stable")
    return ForwardedQueries(
        query_indices,
        np.full(len(query_indices), shard_group),
        np.zeros(len(query_indices)),
        Ragged(cells.take(order), compute_offsets(probe_counts[query_indices])),
    )


def search_approximate(
    queries: QueryBlock, shards: ShardSource, search_parameters: SearchParameters, top_k: TopK, counters: WorkCounters
) -> ForwardedQueries:
    """Implement `Method.search_approximate`."""
    counters.method_names.add("scan")
    max_keys = np.minimum(_KEY_PER_SQUARED_RADIUS * queries.compute_search_radius(top_k.bounds) ** 2, MAX_KEY)
    precision = backends.select_backend().fastest_precision
    search = _BlockSearch(queries, shards, precision, search_parameters, top_k, counters, max_keys)
    forwarded = search.search_local_shards()
    if retry := search.create_float32_retry():
        query_indices, float32_search = retry
        retried = float32_search.search_local_shards()
        top_k.merge(query_indices, float32_search.top_k.right_rows, float32_search.top_k.distances)
        not_retried = forwarded.take(~np.isin(forwarded.query_indices, query_indices))
        retried = retried._replace(query_indices=query_indices[retried.query_indices])
        return ForwardedQueries.concatenate([not_retried, retried])
    return forwarded


def search_forwarded(
    queries: QueryBlock,
    shards: ShardSource,
    search_parameters: SearchParameters,
    top_k: TopK,
    counters: WorkCounters,
    forwarded: ForwardedQueries,
) -> None:
    """Implement `Method.search_forwarded`. The search state is each query's maximum key."""
    precision = backends.select_backend().fastest_precision
    search = _BlockSearch(queries, shards, precision, search_parameters, top_k, counters, forwarded.search_state)
    search.search_cells(forwarded.cells)
    if retry := search.create_float32_retry():
        query_indices, float32_search = retry
        float32_search.search_cells(forwarded.cells[query_indices])
        top_k.merge(query_indices, float32_search.top_k.right_rows, float32_search.top_k.distances)
