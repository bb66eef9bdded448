"""A rough model of each stage's seconds on one core. It never reads a clock, so plans are deterministic."""

from typing import NamedTuple

from netjoin.request.request import Request
from netjoin_workers.backends import select_backend
from netjoin_workers.spaces import create_reference

BLAS_THROUGHPUT = 40e9  # multiply-adds per second

MAX_SHARD_ROWS = 96_000
MAX_TASKS = 50_000  # in one stage, so that the scheduler and the driver's summaries stay small

_SCANNED_WIDTH_FRACTION = 0.7  # early exit skips the trailing dimensions of most pairs
_PAIR_OVERHEAD_DIMENSIONS = 12  # the fixed cost of a pair, in multiply-adds

# Bounds leave _BASE_CANDIDATE_ROWS * 2 ** (intrinsic dimension / _DIMENSIONS_PER_DOUBLING) rows for each query.
_BASE_CANDIDATE_ROWS = 300
_DIMENSIONS_PER_DOUBLING = 1.3
_MAX_INTRINSIC_DIMENSION = 60  # beyond it bounds prune nothing, and the power would overflow
_PROBED_ROWS_PER_SQRT_ROW = 70  # an approximate search scans this multiple of sqrt(right rows) for each query

_MAX_TREE_DIMENSIONS = 4  # up to here a tree method runs, which needs neither cells nor codes
_TREE_ROW_SECONDS = 1e-6
_TREE_MATCH_SECONDS = 1e-7
_SCAN_ROW_SECONDS = 3e-6
_SCAN_MATCH_SECONDS = 4e-7
_VALUE_SECONDS = 2.5e-8  # to read, shuffle and store one value of a row

_REFINE_EDGE_SECONDS = 1.2e-7
_REFINE_VALUE_SECONDS = 5e-11  # for each dimension of each of the k * k proposed pairs

_RANGE_MATCHES_PER_ROW = 10  # assumed where there is no k
_EXTRA_RERANKED_ROWS = 4  # that a candidate list holds beyond k
_EXACT_RERANK_FACTOR = 3  # a proof reranks several times as many rows as a candidate list holds
_RERANK_PAIR_NANOSECONDS = 30
_RERANK_VALUE_NANOSECONDS = 0.25

_MIN_PCA_DIMENSIONS = 24  # narrower rows leave early exit nothing to skip
_PCA_FIT_FACTOR = 6  # multiply-adds of the eigendecomposition, over dimensions cubed
_PCA_SAVED_FRACTION = 0.5  # of a full scan

_AUDIT_PAIR_SECONDS = 2e-7  # to recompute the distance of a returned pair
_AUDIT_VALUE_SECONDS = 5e-9
_AUDIT_ROW_SECONDS = 1e-4  # to evaluate one row in Python
_MIN_AUDIT_ROWS = 8
_MAX_AUDIT_ROWS = 1000


class AuditSize(NamedTuple):
    """How many left rows to audit, and against what fraction of the right rows."""

    row_count: int
    right_fraction: float


def count_stored_rows(request: Request) -> int:
    """Return the rows of both sides. A self-join stores its rows once."""
    return request.left.row_count + (0 if request.has_identical_sides else request.right.row_count)


def _count_pairs(request: Request) -> float:
    return request.left.row_count * request.right.row_count / (2 if request.has_identical_sides else 1)


def _count_returned_matches(request: Request) -> int:
    return min(request.options.k or _RANGE_MATCHES_PER_ROW, request.right.row_count)


def estimate_pair_seconds(code_width: int) -> float:
    """Return the seconds to score one pair by its codes."""
    return (
        _SCANNED_WIDTH_FRACTION * code_width + _PAIR_OVERHEAD_DIMENSIONS
    ) / select_backend().multiply_adds_per_second


def estimate_partition_seconds(request: Request, code_width: int) -> float:
    """Return the seconds to read, rotate, shuffle and cluster every row."""
    dimensions = request.dimensions
    row_seconds = _TREE_ROW_SECONDS if dimensions <= _MAX_TREE_DIMENSIONS else _SCAN_ROW_SECONDS
    row_seconds += dimensions * _VALUE_SECONDS + dimensions * code_width / BLAS_THROUGHPUT
    return count_stored_rows(request) * row_seconds


def estimate_search_seconds(request: Request, mode: str, code_width: int, intrinsic_dimension: float) -> float:
    """Return the seconds that the search and certify stages spend scoring pairs."""
    right_row_count = max(request.right.row_count, 1)
    doublings = min(intrinsic_dimension, _MAX_INTRINSIC_DIMENSION) / _DIMENSIONS_PER_DOUBLING
    scanned_fraction = min(1.0, _BASE_CANDIDATE_ROWS * 2**doublings / right_row_count)
    if mode == "recall":
        scanned_fraction = min(scanned_fraction, _PROBED_ROWS_PER_SQRT_ROW / right_row_count**0.5)
    return _count_pairs(request) * scanned_fraction * estimate_pair_seconds(code_width)


def estimate_refine_seconds(k: int, code_width: int) -> float:
    """Return the seconds of one NN-descent iteration, for each row."""
    return k * _REFINE_EDGE_SECONDS + k * k * code_width * _REFINE_VALUE_SECONDS


def estimate_reduce_seconds(request: Request) -> float:
    """Return the seconds to merge and write the matches."""
    match_seconds = _TREE_MATCH_SECONDS if request.dimensions <= _MAX_TREE_DIMENSIONS else _SCAN_MATCH_SECONDS
    return request.left.row_count * min(request.options.k or 1, request.right.row_count) * match_seconds


def _estimate_linear_seconds(request: Request, code_width: int) -> float:
    """Return the seconds of the stages whose cost is linear in the rows."""
    return estimate_partition_seconds(request, code_width) + estimate_reduce_seconds(request)


def estimate_job_seconds(
    request: Request, mode: str, code_width: int | None = None, intrinsic_dimension: float | None = None
) -> float:
    """Return the seconds of the whole job. Without `code_width` and `intrinsic_dimension`, assume full-rank rows."""
    code_width = code_width or request.dimensions
    search_seconds = estimate_search_seconds(request, mode, code_width, intrinsic_dimension or code_width)
    return search_seconds + _estimate_linear_seconds(request, code_width)


def estimate_rerank_nanoseconds(request: Request) -> float:
    """Return the nanoseconds to compute the exact distances of one query's candidates."""
    pair_nanoseconds = _RERANK_PAIR_NANOSECONDS + request.dimensions * _RERANK_VALUE_NANOSECONDS
    factor = 1 if request.options.mode == "recall" else _EXACT_RERANK_FACTOR
    return (_count_returned_matches(request) + _EXTRA_RERANKED_ROWS) * pair_nanoseconds * factor


def is_pca_worthwhile(request: Request) -> bool:
    """Return whether early exit on principal axes saves more than fitting them and rotating every row costs."""
    dimensions = request.dimensions
    multiply_adds = _PCA_FIT_FACTOR * dimensions**3 + count_stored_rows(request) * dimensions * dimensions / 2
    saved_seconds = _PCA_SAVED_FRACTION * _count_pairs(request) * dimensions / select_backend().multiply_adds_per_second
    return dimensions >= _MIN_PCA_DIMENSIONS and multiply_adds / BLAS_THROUGHPUT < saved_seconds


def compute_audit_size(
    request: Request, scored_pairs: int, code_width: int, work_fraction: float, has_prebuilt_shards: bool
) -> AuditSize:
    """Return the largest audit that costs `work_fraction` of a job that scored `scored_pairs`."""
    partitioned_fraction = request.left.row_count / count_stored_rows(request) if has_prebuilt_shards else 1.0
    linear_seconds = partitioned_fraction * _estimate_linear_seconds(request, code_width)
    budget_seconds = work_fraction * (scored_pairs * estimate_pair_seconds(code_width) + linear_seconds)
    right_row_seconds, pair_seconds = create_reference(request.options.space).estimate_seconds(request.dimensions)
    fixed_seconds = request.right.row_count * right_row_seconds
    match_seconds = _count_returned_matches(request) * (_AUDIT_PAIR_SECONDS + _AUDIT_VALUE_SECONDS * request.dimensions)
    left_row_seconds = request.right.row_count * pair_seconds + match_seconds + _AUDIT_ROW_SECONDS
    row_count = min(max(int((budget_seconds - fixed_seconds) / left_row_seconds), _MIN_AUDIT_ROWS), _MAX_AUDIT_ROWS)
    return AuditSize(row_count, min(1.0, budget_seconds / (fixed_seconds + row_count * left_row_seconds)))
