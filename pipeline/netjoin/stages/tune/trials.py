"""Trials: a sample searched over a geometric grid of probe factors, and compared with its ground truth."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.job.context import JobContext
from netjoin.job.exact_thresholds import ExactThresholds
from netjoin.job.knn_graph import can_refine
from netjoin.job.probe_ramp import SPARSITY_PARAMETERS, ProbeRamp, choose_tail_multiplier
from netjoin.job.query_sample import QuerySample, compute_recalls
from netjoin.job.shard_io import DataShards
from netjoin.job.strategy import compute_radius_scale
from netjoin.stages.tune.sample_search import SampleSearch
from netjoin.storage.chunks import Chunk, gather_rows
from netjoin_workers.methods.base import SearchParameters
from netjoin_workers.methods.local_join import WorkCounters
from netjoin_workers.topk.collectors import NO_ROW
from netjoin_workers.topk.matches import Matches
from netjoin_workers.topk.topk import TopK

GRID_RATIO = 1.6
"""The ratio between consecutive probe factors of a grid."""

_CACHED_GRID_STEPS = 3
_UNCACHED_GRID_STEPS = 7  # a longer grid costs less than a second pass over shards on disk
_COST_EXPONENT = 1.3  # the pairs that a search scores grow about as this power of its probe factor
_PRIOR_MISS_COUNT = 0.3  # keeps the logarithm finite for a trial without a miss
_UNSIMULATED_GAIN_DIVISOR = 6  # the paths of NN-descent that are not simulated add about a sixth to the gain


class Trial(NamedTuple):
    """The outcome of searching the sample at one probe factor."""

    probe_factor: float
    recalls: Array  # of the rows that have a true match
    scored_pairs: float
    top_k: TopK | None = None  # kept only to simulate NN-descent

    @property
    def log_miss_rate(self) -> float:
        return math.log(1 - self.recalls.mean() + _PRIOR_MISS_COUNT / self.recalls.size)


class GroundTruth(NamedTuple):
    """The exact join of the sample."""

    matches: Matches
    scored_pairs: int
    search_radii: Array
    exact_thresholds: ExactThresholds


def _drop_nan(recalls: Array) -> Array:
    return np.asarray(recalls[~np.isnan(recalls)])


@dataclass
class TrialRunner:
    """Runs trials on one sample, and adds their cost to `counters`."""

    executor: Executor
    job: JobContext
    chunks: list[Chunk]  # of the left side
    sample: QuerySample
    refine_factor: float
    counters: WorkCounters
    is_refined: bool = False  # whether the trials include the simulated effect of NN-descent
    probe_ramp: ProbeRamp | None = None
    _ground_truth: GroundTruth | None = field(default=None, init=False)

    @property
    def grid_steps(self) -> int:
        return _CACHED_GRID_STEPS if DataShards(self.job).fits_in_cache else _UNCACHED_GRID_STEPS

    @property
    def ground_truth(self) -> GroundTruth:
        """Available once a grid has run."""
        assert self._ground_truth is not None
        return self._ground_truth

    def run_grid(self, min_probe_factor: float, step_count: int | None = None) -> list[Trial]:
        """Return the trials at `min_probe_factor` and the steps above it."""
        probe_factors = [min_probe_factor * GRID_RATIO**step for step in range(step_count or self.grid_steps)]
        if not self.job.is_knn:
            return list(map(self._run_range_trial, probe_factors))
        top_ks, counters = SampleSearch(self.sample, probe_factors, self.refine_factor).run(self.executor)
        self.counters.add(counters)
        self._compute_ground_truth(top_ks[-1].bounds)
        weights = np.array(probe_factors) ** _COST_EXPONENT
        pair_counts = counters.scored_pairs * weights / weights.sum()
        keeps_top_k = can_refine(self.job)  # a large k makes the neighbours large
        trials = [
            Trial(probe_factor, self._compute_recalls(top_k), scored_pairs, top_k if keeps_top_k else None)
            for probe_factor, top_k, scored_pairs in zip(probe_factors, top_ks, pair_counts, strict=True)
        ]
        return self.simulate_refinement(trials) if self.is_refined else trials

    def fit_probe_ramp(self, trial: Trial, target: float, is_refined: bool) -> bool:
        """Return whether the misses of `trial` concentrate in sparse rows. If so, later trials use a probe ramp."""
        search_radii = self.ground_truth.search_radii[np.unique(self.ground_truth.matches.left_rows)]
        if (multiplier := choose_tail_multiplier(trial.recalls, search_radii, target, is_refined)) is None:
            return False
        sparsities = self._measure_sparsities(self.sample)
        self.probe_ramp = ProbeRamp.fit(sparsities, multiplier)
        self.sample = replace(self.sample, probe_multipliers=self.probe_ramp.compute_multipliers(sparsities))
        return True

    def simulate_refinement(self, trials: list[Trial]) -> list[Trial]:
        """Return the trials as they would be after NN-descent, which cannot itself run without the whole graph.

        It finds a missed neighbour if that row's own search finds the query, or one of the query's neighbours.
        """
        expected, top_ks = self.ground_truth.matches, [trial.top_k for trial in trials if trial.top_k]
        missed_masks = [
            (top_k.right_rows[expected.left_rows] != expected.right_rows[:, None]).all(axis=1) for top_k in top_ks
        ]
        if not len(missed_rows := np.unique(expected.right_rows[np.any(missed_masks, axis=0)])):
            return trials
        missed_top_ks, order = self._search_missed_rows(missed_rows, [trial.probe_factor for trial in trials])
        refined_trials = []
        for trial, top_k, missed_top_k, missed_mask in zip(trials, top_ks, missed_top_ks, missed_masks, strict=True):
            query_indices, right_rows, distances = expected.take(missed_mask)
            query_neighbours = np.column_stack([top_k.right_rows[query_indices], self.sample.row_ids[query_indices]])
            missed_neighbours = missed_top_k.right_rows[order[np.searchsorted(missed_rows, right_rows)]]
            is_shared = query_neighbours[:, :, None] == missed_neighbours[:, None, :]
            recovered = (is_shared & (query_neighbours != NO_ROW)[:, :, None]).any(axis=(1, 2))
            top_k.merge(
                query_indices[recovered], right_rows[recovered, None], distances[recovered, None], update_bounds=False
            )
            refined = trial._replace(recalls=self._compute_recalls(top_k))
            miss_factor = math.exp((refined.log_miss_rate - trial.log_miss_rate) / _UNSIMULATED_GAIN_DIVISOR)
            refined_trials.append(refined._replace(recalls=1 - (1 - refined.recalls) * miss_factor))
        return refined_trials

    def _search_missed_rows(self, row_ids: Array, probe_factors: list[float]) -> tuple[list[TopK], Array]:
        """Return their neighbours at each probe factor, and the query index of each of the ascending `row_ids`."""
        points = gather_rows(self.executor, self.job.store, self.chunks, row_ids)
        sample = QuerySample.save(self.job, f"missed-{probe_factors[0]:.6g}-{self.refine_factor:g}", points)
        if self.probe_ramp:
            multipliers = self.probe_ramp.compute_multipliers(self._measure_sparsities(sample))
            sample = replace(sample, probe_multipliers=multipliers)
        top_ks, counters = SampleSearch(sample, probe_factors, self.refine_factor).run(self.executor)
        self.counters.add(counters)
        return top_ks, np.argsort(sample.row_ids)

    def _run_range_trial(self, probe_factor: float) -> Trial:
        bounds = np.full(len(self.sample), self.job.options.max_distance)
        self._compute_ground_truth(bounds)
        radius_scale = compute_radius_scale(SearchParameters(probe_factor))
        matches, counters = self.sample.join_exactly(self.executor, bounds, radius_scale)
        self.counters.add(counters)
        recalls = compute_recalls(matches, self.ground_truth.matches, len(self.sample))
        return Trial(probe_factor, _drop_nan(recalls), counters.scored_pairs)

    def _compute_ground_truth(self, bounds: Array) -> None:
        """Join the sample exactly within `bounds`, unless that has been done."""
        if self._ground_truth is not None:
            return
        sample, options = self.sample, self.job.options
        matches, counters = sample.join_exactly(self.executor, bounds)
        self.counters.add(counters)
        kth_distances = matches.get_kth_distances(len(sample), options.k, options.max_distance)
        search_radii = sample.load_queries().compute_search_radius(kth_distances)
        thresholds = ExactThresholds.fit(search_radii, sample.load_residuals())
        self._ground_truth = GroundTruth(matches, counters.scored_pairs, search_radii, thresholds)

    def _compute_recalls(self, top_k: TopK) -> Array:
        truth = self.ground_truth
        return _drop_nan(self.sample.compute_search_recalls(top_k, truth.matches, truth.exact_thresholds))

    def _measure_sparsities(self, sample: QuerySample) -> Array:
        """Return each row's search radius after a search of its nearest cell."""
        probe_factor, refine_factor = SPARSITY_PARAMETERS
        (top_k,), counters = SampleSearch(sample, [float(probe_factor)], refine_factor).run(self.executor)
        self.counters.add(counters)
        return sample.load_queries().compute_search_radius(top_k.bounds)
