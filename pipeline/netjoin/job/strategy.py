"""The four search strategies. Each lists the passes over the query shards that produce its candidates."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from netjoin.job.context import JobContext
from netjoin.job.exact_thresholds import ExactThresholds
from netjoin.job.probe_ramp import ProbeRamp
from netjoin_workers.methods.base import SearchParameters

MAX_ATTEMPTS = 3
"""Approximate searches whose recall check may fail before the join runs exactly."""

_BOUNDING_PROBE_FACTOR = 0.4  # of a search that only gives the certify pass its upper bounds
_FILTERED_BOUNDING_PROBE_FACTOR = 2.0  # with `where`, the eligible rows are farther
_EXACT_PROBE_FACTOR = 10  # at which a range search covers its whole radius

# The changes after a failed recall check.
_RETRY_PROBE_GROWTH = 1.3  # to the power of the attempt
_REFINED_RETRY_PROBE_GROWTH = 2.5  # after NN-descent, recall responds less to the probe factor
_RETRY_REFINE_INCREMENT = 0.5


class Pass(Enum):
    BOUND = auto()  # store an upper bound for each query, and count the pairs within it
    SEARCH = auto()  # find candidates in the query's own shard group
    FORWARD = auto()  # search the other shard groups, for the queries that SEARCH sent to them
    REFINE = auto()  # run one NN-descent iteration
    CERTIFY = auto()  # scan every shard pair that lower bounds cannot exclude


@dataclass(frozen=True)
class ExactKnn:
    """Find the true k nearest neighbours, or neighbours within a factor of 1 + eps."""

    parameters: SearchParameters | None  # of the search that finds upper bounds. None: the method needs none
    forwards_queries: bool  # True: queries move to the shard groups. False: tasks load the shards for their queries

    @property
    def passes(self) -> tuple[Pass, Pass]:
        return (Pass.SEARCH, Pass.FORWARD) if self.forwards_queries else (Pass.BOUND, Pass.CERTIFY)


@dataclass(frozen=True)
class ApproximateKnn:
    """Probe the nearest cells of each query, as an IVF index does."""

    parameters: SearchParameters
    exact_thresholds: ExactThresholds  # selects the queries that are then joined exactly
    probe_ramp: ProbeRamp | None = None
    is_refined: bool = False  # only with one shard group, so no query is forwarded

    @property
    def passes(self) -> tuple[Pass, Pass]:
        return Pass.SEARCH, (Pass.REFINE if self.is_refined else Pass.FORWARD)


@dataclass(frozen=True)
class ExactRange:
    """Find every pair within the radius, which is each query's upper bound."""

    @property
    def passes(self) -> tuple[Pass, Pass]:
        return Pass.BOUND, Pass.CERTIFY


@dataclass(frozen=True)
class ApproximateRange:
    """Scan only the cells within `radius_scale` times the radius."""

    radius_scale: float

    @property
    def passes(self) -> tuple[Pass, Pass]:
        return Pass.BOUND, Pass.CERTIFY


type Strategy = ExactKnn | ApproximateKnn | ExactRange | ApproximateRange


class ExactFallback(NamedTuple):
    """The decision to run a join with `recall` exactly."""

    reason: str


class TuningResult(NamedTuple):
    """The parameters that tuning selected for an approximate search and for its recall check."""

    parameters: SearchParameters
    exact_thresholds: ExactThresholds
    stake: float  # of the recall test
    draw_sizes: list[int]  # the rows of each successive draw of the recall check
    is_refined: bool = False
    probe_ramp: ProbeRamp | None = None

    def escalate_parameters(self, attempt: int) -> TuningResult | ExactFallback:
        """Return the parameters for `attempt`, after the recall check of the previous one failed."""
        if attempt >= MAX_ATTEMPTS:
            return ExactFallback(f"the recall check failed in {MAX_ATTEMPTS} attempts")
        probe_factor, refine_factor = self.parameters
        growth = _REFINED_RETRY_PROBE_GROWTH if self.is_refined else _RETRY_PROBE_GROWTH**attempt
        parameters = SearchParameters(probe_factor * growth, refine_factor + _RETRY_REFINE_INCREMENT)
        return self._replace(parameters=parameters)


def compute_radius_scale(parameters: SearchParameters) -> float:
    """Return the fraction of its radius that a range search covers at these parameters."""
    return min(float(parameters.probe_factor) / _EXACT_PROBE_FACTOR, 1.0)


def get_radius_scale(strategy: Strategy) -> float:
    return strategy.radius_scale if isinstance(strategy, ApproximateRange) else 1.0


def select_strategy(job: JobContext, tuning: TuningResult | None) -> Strategy:
    """Return an approximate strategy if there is a `tuning`, and otherwise an exact one."""
    if not job.is_knn:
        return ApproximateRange(compute_radius_scale(tuning.parameters)) if tuning else ExactRange()
    if tuning:
        return ApproximateKnn(tuning.parameters, tuning.exact_thresholds, tuning.probe_ramp, tuning.is_refined)
    if not job.method.traits.needs_bounds:
        return ExactKnn(None, forwards_queries=True)
    probe_factor = _FILTERED_BOUNDING_PROBE_FACTOR if job.has_where_predicates else _BOUNDING_PROBE_FACTOR
    return ExactKnn(SearchParameters(probe_factor if job.layout.has_right_cells else 0.0), forwards_queries=False)
