"""The CPU back end: 8-bit codes in a SIMD microkernel where the processor has one, and float32 BLAS otherwise."""

from typing import NamedTuple, override

import numpy as np

from netjoin_workers.backends.base import Backend, CandidatePairs, Precision, QueryBatch, RangeSearch, Ranking
from netjoin_workers.backends.cpu import scan
from netjoin_workers.backends.cpu.candidate_lists import CpuCandidateLists
from netjoin_workers.backends.cpu.code_cache import ShardCodes, get_or_pack_codes
from netjoin_workers.backends.cpu.codec import Codec
from netjoin_workers.backends.cpu.float32 import Float32Codec
from netjoin_workers.backends.cpu.int8 import Int8Codec
from netjoin_workers.backends.cpu.ranking import rank_scores
from netjoin_workers.jit import Array, cpu_features
from netjoin_workers.shards.shard import Shard

_MULTIPLY_ADDS_PER_SECOND = {"avx512vnni": 350e9, "avx2": 140e9, "blas": 35e9}
_MAX_PANEL_ROWS = 64  # a cell's codes are padded to complete panels
_TYPICAL_SCALE_COUNT = 3  # the scales at which a shard's 8-bit codes are cached
_BYTES_PER_SLOT = 16  # besides the codes: norms and point indices
# A candidate list whose highest score is below this multiple of the rounding bias is ordered by chance.
_MIN_SCORE_TO_BIAS_RATIO = 5


class CpuShard(NamedTuple):
    """A shard's codes, and what is needed to encode and filter queries against them."""

    codec: Codec
    codes: ShardCodes
    dimension_checkpoints: Array
    predicate_keys: Array  # by point index
    point_ranks: Array | None  # by point index


class _CpuRangeSearch(RangeSearch):
    def __init__(self, prepared: CpuShard, queries: QueryBatch, search_radii: Array, batch_size: int) -> None:
        self._codec = prepared.codec
        self._packed, self._scale, self._point_order = prepared.codes
        self._queries = queries
        self._batch_size = batch_size
        self._query_codes, self._errors = self._codec.encode_queries(
            queries.coordinates, prepared.dimension_checkpoints, self._scale
        )
        self._thresholds = self._codec.compute_thresholds(self._scale * search_radii, self._errors, self._packed)
        self._pair_filter = scan.create_pair_filter(
            queries,
            prepared.predicate_keys[self._point_order],
            None if prepared.point_ranks is None else prepared.point_ranks[self._point_order],
        )
        self._hits = scan.allocate_hits(self._packed, batch_size)
        self._next_probe = 0

    @property
    @override
    def is_finished(self) -> bool:
        return self._next_probe >= len(self._queries.probe_lists.query_indices)

    @override
    def fetch_candidates(self) -> CandidatePairs:
        self._next_probe, hit_count, scored_pair_count = scan.scan_range(
            self._query_codes,
            self._thresholds,
            self._queries.probe_lists,
            self._packed,
            self._pair_filter,
            self._hits,
            self._batch_size,
            self._next_probe,
        )
        point_indices = self._point_order.take(self._hits.slots[:hit_count])
        return CandidatePairs(self._hits.query_indices[:hit_count], point_indices, scored_pair_count)

    @override
    def find_unrepresentable_queries(self) -> Array:
        return self._codec.find_unrepresentable(self._queries.coordinates, self._scale)

    @override
    def shrink_radii(self, batch_indices: Array, search_radii: Array) -> None:
        self._thresholds[batch_indices] = self._codec.compute_thresholds(
            self._scale * search_radii, self._errors[batch_indices], self._packed
        )

    @override
    def cancel_queries(self, mask: Array) -> None:
        self._thresholds[mask] = 0


class CpuBackend(Backend[CpuShard, CpuCandidateLists]):
    def __init__(self) -> None:
        self._codecs: dict[Precision, Codec] = {Precision.QUANTIZED: Int8Codec(), Precision.FLOAT32: Float32Codec()}
        self.fastest_precision = Precision.QUANTIZED if cpu_features.MICROKERNEL else Precision.FLOAT32
        self.name = self._codecs[self.fastest_precision].name
        self.multiply_adds_per_second = _MULTIPLY_ADDS_PER_SECOND[self.name]

    @override
    def estimate_code_bytes(self, row_count: int, cell_count: float, dimensions: int) -> float:
        return (row_count + _MAX_PANEL_ROWS * cell_count) * (_TYPICAL_SCALE_COUNT * dimensions + _BYTES_PER_SLOT)

    @override
    def prepare_shard(
        self,
        shard: Shard,
        query_coordinates: Array,
        precision: Precision,
        *,
        prefer_reuse: bool,
        point_ranks: Array | None = None,
    ) -> CpuShard:
        codec = self._codecs[precision]
        checkpoints = shard.transform.dimension_checkpoints
        checkpoints = checkpoints[checkpoints <= query_coordinates.shape[1]]
        codes = get_or_pack_codes(shard, codec, query_coordinates, checkpoints, prefer_reuse, point_ranks)
        return CpuShard(codec, codes, checkpoints, shard.points.keys, point_ranks)

    @override
    def search_range(
        self, prepared: CpuShard, queries: QueryBatch, search_radii: Array, batch_size: int
    ) -> RangeSearch:
        return _CpuRangeSearch(prepared, queries, search_radii, batch_size)

    @override
    def create_candidate_lists(self, max_keys: Array, min_length: int, shard_count: int) -> CpuCandidateLists:
        return CpuCandidateLists(max_keys, min_length, shard_count)

    @override
    def search_top_k(
        self,
        prepared: CpuShard,
        queries: QueryBatch,
        candidate_lists: CpuCandidateLists,
        list_indices: Array,
        shard_id: int,
    ) -> Array:
        codec = prepared.codec
        packed, scale, _ = prepared.codes  # a stored shard is sorted by cell, so its slots are its point indices
        rounding_bias = codec.estimate_rounding_bias(prepared.dimension_checkpoints[-1])
        key_per_score = scale**-2
        thresholds = candidate_lists.get_max_keys(list_indices) / key_per_score + rounding_bias
        scan.scan_top_k(
            codec.encode_queries(queries.coordinates, prepared.dimension_checkpoints, scale).codes,
            thresholds,
            queries.probe_lists,
            packed,
            scan.create_pair_filter(queries, prepared.predicate_keys),
            scan.allocate_hits(packed, 0),
            rounding_bias,
            key_per_score,
            list_indices,
            candidate_lists.entries,
            candidate_lists.get_first_id(shard_id),
        )
        is_within_rounding_error = thresholds < _MIN_SCORE_TO_BIAS_RATIO * rounding_bias
        return np.asarray(is_within_rounding_error | codec.find_unrepresentable(queries.coordinates, scale))

    @override
    def rank_points(self, shard: Shard, query_coordinates: Array, count: int) -> Ranking:
        codec, (packed, scale, _), checkpoints, _, _ = self.prepare_shard(
            shard, query_coordinates, Precision.FLOAT32, prefer_reuse=False
        )
        query_codes, errors = codec.encode_queries(query_coordinates, checkpoints, scale)
        point_indices, min_omitted_scores = rank_scores(packed.codes @ query_codes.T, count)
        return Ranking(
            point_indices, lambda radii: min_omitted_scores <= codec.compute_thresholds(scale * radii, errors, packed)
        )
