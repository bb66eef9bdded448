"""Enforcing the recall of every stratum: test each one, and search again for those that do not pass.

It runs once the mean recall is proved. A repair only adds candidates, so no earlier proof is lost.
"""

import math

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.job.candidate_writer import PassOutput, merge_pass_outputs
from netjoin.job.context import JobContext
from netjoin.job.exact_thresholds import ExactThresholds
from netjoin.job.results import ReduceOutput
from netjoin.job.strata.definition import ADDED, QuerySubset, Stratum
from netjoin.job.strata.features import remove_features
from netjoin.job.strategy import ApproximateKnn, ExactKnn, TuningResult, compute_radius_scale
from netjoin.stages.audit.strata_check import StrataChecker, StratumState
from netjoin.stages.certify import SubsetTask, certify_subsets
from netjoin.stages.reduce.merge import reduce_candidates, resend_results
from netjoin.stages.search.forwarded import search_forwarded
from netjoin.stages.search.local import search_shards
from netjoin_workers.methods.base import SearchParameters

_PROBE_MULTIPLIERS = 1.6, 6.4  # of the approximate repairs, which come before an exact one
_REFINE_MULTIPLIER = 2.5  # times the probe multiplier
_NN_DESCENT_PROBE_MULTIPLIER = 2  # NN-descent is worth about twice the probe factor
_MIN_APPROXIMATE_ROW_COUNT = 2000  # a smaller stratum is repaired exactly, which needs no second test


def _scale_parameters(tuning: TuningResult, multiplier: float) -> SearchParameters:
    """Return a repair's parameters. It must also make up for the first search's probe ramp and NN-descent."""
    ramp_multiplier = float(tuning.probe_ramp.multipliers[-1]) if tuning.probe_ramp else 1.0
    lost_multiplier = max(ramp_multiplier, _NN_DESCENT_PROBE_MULTIPLIER if tuning.is_refined else 1)
    probe_factor, refine_factor = tuning.parameters
    return SearchParameters(
        probe_factor * (multiplier * lost_multiplier), refine_factor * (multiplier * _REFINE_MULTIPLIER)
    )


def _search_strata(
    checker: StrataChecker, job: JobContext, strata: list[Stratum], parameters: SearchParameters, is_exact: bool
) -> PassOutput:
    """Return candidates for the rows of `strata`. For ADDED, every row is joined exactly with the added shards."""
    executor, shards, features_attempt = checker.executor, checker.shards, checker.job.attempt
    tasks, outputs = [], []
    if ADDED in strata:
        added_shard_ids = np.arange(job.prebuilt_shard_count, len(shards.data_shards))
        all_rows = QuerySubset([ADDED], features_attempt)
        tasks += [SubsetTask(job, shard.key, all_rows, added_shard_ids, 1.0) for shard in shards.query_shards]
    subset = QuerySubset([stratum for stratum in strata if stratum != ADDED], features_attempt)
    if subset.strata and job.is_knn:
        strategy = (
            ExactKnn(parameters, forwards_queries=True)
            if is_exact
            else ApproximateKnn(parameters, ExactThresholds(max_radius=math.inf))
        )
        search_outputs = search_shards(executor, job, shards, strategy, subset)
        outputs += [PassOutput(output.candidates, output.counters) for output in search_outputs]
        outputs.append(search_forwarded(executor, job, search_outputs, parameters))
    elif subset.strata:
        radius_scale = 1.0 if is_exact else compute_radius_scale(parameters)
        tasks += [SubsetTask(job, shard.key, subset, None, radius_scale) for shard in shards.query_shards]
    return merge_pass_outputs([*outputs, certify_subsets(executor, tasks)])


def enforce_strata(
    checker: StrataChecker, tuning: TuningResult, results: ReduceOutput, validation_rows: Array
) -> tuple[ReduceOutput, list[StratumState]]:
    """Return `results` with the candidates of any repairs merged in, and the final state of each stratum."""
    executor, job = checker.executor, checker.job

    def repair_strata(failed: list[StratumState], parameters: SearchParameters, is_exact: bool) -> None:
        """Run a further attempt, which has its own files and its own part of the risk."""
        nonlocal job, results
        previous_keys, job = job.keys, job.for_attempt(job.attempt + 1)
        map_outputs, counters = _search_strata(checker, job, [state.stratum for state in failed], parameters, is_exact)
        checker.counters.add(counters)
        map_outputs += resend_results(executor, job, results.partitions)
        job.store.remove(previous_keys.results_prefix)
        results = reduce_candidates(executor, job, map_outputs, validation_rows)
        for state in failed:
            state.record_repair(is_exact)

    def is_large(stratum: Stratum) -> bool:
        return stratum != ADDED and stratum.fraction * job.plan.left_rows >= _MIN_APPROXIMATE_ROW_COUNT

    states = pending = checker.create_states()
    checker.test_strata(states, results.partitions, job.attempt)
    for multiplier in _PROBE_MULTIPLIERS:
        if pending := [state for state in pending if state.status is None and is_large(state.stratum)]:
            repair_strata(pending, _scale_parameters(tuning, multiplier), is_exact=False)
            checker.test_strata(pending, results.partitions, job.attempt)
    if pending := [state for state in states if state.status is None]:
        repair_strata(pending, tuning.parameters, is_exact=True)
    remove_features(checker.job)
    return results, states
