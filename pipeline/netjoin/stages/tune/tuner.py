"""Choosing the search parameters, and the size of the recall check, that minimise their total cost."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.job.context import JobContext
from netjoin.job.knn_graph import can_refine
from netjoin.job.memory_limits import get_max_checked_rows, get_max_tuning_rows
from netjoin.job.query_sample import QuerySample, SamplePurpose, draw_samples
from netjoin.job.shard_io import DataShards
from netjoin.job.strategy import ExactFallback, TuningResult
from netjoin.planning import cost_model, recall_test
from netjoin.stages.tune.trials import GRID_RATIO, Trial, TrialRunner
from netjoin.storage.chunks import Chunk
from netjoin_workers.methods.base import SearchParameters
from netjoin_workers.methods.local_join import WorkCounters

# Sample sizes. Only rows with a true match count.
_MIN_CHECK_ROWS = 600
_MIN_CHECK_MISSES = 15  # that a check expects at the target recall
_MIN_TUNING_FRACTION = 0.8  # of the smallest check
_TUNING_ROWS_FACTOR = 0.25  # times the left rows to the power 2/3: a larger job repays a more precise choice
_MAX_TUNING_ROWS = 2500
_MIN_MATCH_RATE_RATIO = 0.6  # of the rate that the sample was sized for. Below it, a larger sample is drawn
_LEFT_ROWS_PER_CHECKED_ROW = 12  # with fewer, the exact joins of the samples cost too much of an exact join

# The grid.
_MIN_PROBE_FACTOR = 0.75  # times the square of the refine factor, which is the nines of the target
_MIN_REFINED_PROBE_FACTOR = 0.32
_MAX_GRIDS = 5
_MIN_LOG_MISS_STEP = 0.2  # the log miss rate usually falls by 0.5 or more from one step to the next
_PLATEAU_REFINE_GROWTH = 5
_TYPICAL_MISS_FRACTION = 0.8  # of the allowed misses: the trial nearest to it predicts the distribution of recalls

# The margin above the target.
_SAMPLING_ERRORS = 1.7  # standard errors by which the sample may overestimate the recall without failing the check
_MIN_MARGIN = 0.25  # of the allowed misses: a sample is not searched in quite the blocks that the job is
_MIN_RAMP_MARGIN = 0.2  # a probe ramp evens out the recalls of rows, so a sample predicts their mean more closely
_MAX_VARIANCE_RATIO = 2  # of the recalls at the goal to those of the trial
_MIN_GOAL_MISSES = 0.4  # a little above a trial without any miss, so that such a trial reaches the goal

# The pairs that an approximate search may score, as a fraction of those of the sample's exact join. An exact join
# scores each pair of a self-join once, and exits early on distant ones.
_MAX_SYMMETRIC_COST_FRACTION = 0.3
_MAX_COST_FRACTION = 0.6

# NN-descent.
_REFINEMENT_MISS_FRACTION = 0.75  # of the allowed misses, at which the cost of a search without it is estimated
_COST_PER_LOG_MISS = 1.2  # the growth of the log cost, for extrapolating beyond the grid
_REFINEMENT_SAVED_FRACTION = 0.55  # of the pairs scored

# The recall check.
_DRAW_MULTIPLES = 1, 1, 1, 2, 4, 8  # of the check's rows: while the test is undecided, more rows are drawn
_MIN_DRAW_COUNT = 3
_CHECK_SIZE_RATIO = 1.5  # between the sizes that are compared
_CHECK_SIZE_STEPS = 8
_STRATA_ROW_COUNT = 900  # the check by stratum draws the rows that a smaller check of the mean would save
_MAX_DRAWN_VALUES_PER_PAIR = 5  # times `max_pairs`

# Range joins in which few rows have a match.
_RARE_CHECK_FRACTION = 0.22  # of the left rows: the most that are checked
_RARE_CHECK_TOLERANCE = 1.5  # for the error of the first estimate of the match rate
_RARE_SAMPLE_DIVISOR = 8  # of the check's rows
_RARE_MIN_PROBE_FACTOR = 3.0
_RARE_MIN_SPEEDUP = 3
_RARE_DRAW_FRACTIONS = 0.25, 0.75, 0.15, 0.15, 0.5  # of the rows that are expected to suffice


class _Estimate(NamedTuple):
    probe_factor: float
    scored_pairs: float


class _Choice(NamedTuple):
    """A size of the recall check, and the search that is expected to pass it. They sort by cost."""

    cost: float  # pairs scored, times the sample's rows
    probe_factor: float
    goal: float  # the log miss rate
    check_rows: int


def _interpolate_trials(trials: list[Trial], log_miss_rate: float) -> _Estimate | None:
    """Return the search that reaches `log_miss_rate`, or None if no trial does. Misses fall about exponentially."""
    index = next((index for index, trial in enumerate(trials) if trial.log_miss_rate <= log_miss_rate), None)
    if index is None:
        return None
    low, high = trials[max(index - 1, 0)], trials[index]
    weight = (low.log_miss_rate - log_miss_rate) / (low.log_miss_rate - high.log_miss_rate) if index else 1.0
    return _Estimate(
        low.probe_factor * (high.probe_factor / low.probe_factor) ** weight,
        low.scored_pairs + weight * (high.scored_pairs - low.scored_pairs),
    )


def _compute_goal(recalls: Array, target: float, check_rows: int, min_margin: float) -> float:
    """Return the log miss rate to tune for: the first draw should pass, and the minimum number nearly always."""
    risk = recall_test.get_attempt_risk(0)
    first_mean = recall_test.compute_required_mean(recalls, target, check_rows, risk)
    last_mean = recall_test.compute_required_mean(recalls, target, _MIN_DRAW_COUNT * check_rows, risk)
    variance_ratio = min((1 - last_mean) / max(1 - recalls.mean(), 1e-9), _MAX_VARIANCE_RATIO)
    error = math.sqrt(recalls.var() / recalls.size * variance_ratio)
    mean = max(first_mean, last_mean + _SAMPLING_ERRORS * error, target + min_margin * (1 - target))
    return math.log(max(1 - mean, _MIN_GOAL_MISSES / recalls.size))


@dataclass
class _Tuner:
    executor: Executor
    job: JobContext
    chunks: list[Chunk]
    target: float
    counters: WorkCounters
    match_rate: float = 1.0  # the fraction of left rows with a true match, as last estimated

    @property
    def min_check_rows(self) -> int:
        return math.ceil(max(_MIN_CHECK_ROWS, _MIN_CHECK_MISSES / (1 - self.target)))

    def run(self) -> TuningResult | ExactFallback:
        job = self.job
        refine_factor = max(-math.log10(1 - self.target), 1.0)
        min_probe_factor = (_MIN_REFINED_PROBE_FACTOR if can_refine(job) else _MIN_PROBE_FACTOR) * refine_factor**2
        for purpose in (SamplePurpose.TUNING, SamplePurpose.ENLARGED_TUNING):
            if reason := self._find_check_obstacle(self.min_check_rows):
                return ExactFallback(reason) if purpose is SamplePurpose.TUNING else self._tune_for_rare_matches()
            runner = self._create_runner(purpose, self._choose_sample_size(), refine_factor)
            trials = runner.run_grid(min_probe_factor)
            expected_rate, self.match_rate = self.match_rate, len(trials[0].recalls) / len(runner.sample)
            if not self.match_rate:
                return ExactFallback("no sampled row has a match, so the recall cannot be estimated")
            if self.match_rate > _MIN_MATCH_RATE_RATIO * expected_rate:
                break

        is_refined = self._is_refinement_worthwhile(trials, len(runner.sample))
        if job.is_knn and runner.fit_probe_ramp(trials[-1], self.target, is_refined):
            trials = runner.run_grid(min_probe_factor / GRID_RATIO**0.5)
        if is_refined:
            runner.is_refined = True
            trials = runner.simulate_refinement(trials)

        cost_fraction = _MAX_SYMMETRIC_COST_FRACTION if job.is_symmetric and job.is_knn else _MAX_COST_FRACTION
        max_scored_pairs = runner.ground_truth.scored_pairs * cost_fraction
        if job.is_knn:  # an exact join begins with a search too
            max_scored_pairs += trials[0].scored_pairs
        trials, typical_trial = self._extend_grid(runner, trials, max_scored_pairs)
        return self._choose_parameters(runner, trials, typical_trial, max_scored_pairs)

    def _create_runner(self, purpose: SamplePurpose, row_count: int, refine_factor: float) -> TrialRunner:
        (points,) = draw_samples(self.executor, self.job, self.chunks, [row_count], purpose)
        sample = QuerySample.save(self.job, f"tune-{int(purpose)}", points)
        return TrialRunner(self.executor, self.job, self.chunks, sample, refine_factor, self.counters)

    def _choose_sample_size(self) -> int:
        scaled_rows = min(_TUNING_ROWS_FACTOR * self.job.plan.left_rows ** (2 / 3), _MAX_TUNING_ROWS)
        matched_rows = max(_MIN_TUNING_FRACTION * self.min_check_rows, scaled_rows)
        return min(math.ceil(matched_rows / self.match_rate), get_max_tuning_rows(self.job))

    def _find_check_obstacle(self, matched_rows: int) -> str | None:
        """Return why a check of `matched_rows` rows with a match is not affordable, or None if it is."""
        job, row_count = self.job, matched_rows / self.match_rate
        if row_count * _LEFT_ROWS_PER_CHECKED_ROW > job.plan.left_rows:
            return f"checking the recall takes {row_count:,.0f} exact rows, too many of {job.plan.left_rows:,}"
        are_rows_too_many = sum(_DRAW_MULTIPLES[:_MIN_DRAW_COUNT]) * row_count > get_max_checked_rows(job)
        if are_rows_too_many or row_count * job.layout.matches_per_row > 2 * job.layout.max_pairs:
            return f"a sample of {row_count:,.0f} rows and their matches does not fit in memory"
        return None

    def _is_refinement_worthwhile(self, trials: list[Trial], row_count: int) -> bool:
        """Return whether NN-descent applies, and costs less than the scanning that it saves."""
        if not can_refine(self.job):
            return False
        log_miss_rate = math.log(_REFINEMENT_MISS_FRACTION * (1 - self.target))
        if estimate := _interpolate_trials(trials, log_miss_rate):
            scored_pairs = estimate.scored_pairs
        else:
            shortfall = trials[-1].log_miss_rate - log_miss_rate
            scored_pairs = trials[-1].scored_pairs * math.exp(_COST_PER_LOG_MISS * shortfall)
        width = self.job.layout.code_width
        saved_seconds = _REFINEMENT_SAVED_FRACTION * scored_pairs / row_count * cost_model.estimate_pair_seconds(width)
        return saved_seconds > cost_model.estimate_refine_seconds(self.job.search_k, width)

    def _compute_goal(self, runner: TrialRunner, trial: Trial, check_rows: int) -> float:
        min_margin = _MIN_RAMP_MARGIN if runner.probe_ramp else _MIN_MARGIN
        return _compute_goal(trial.recalls, self.target, check_rows, min_margin)

    def _extend_grid(
        self, runner: TrialRunner, trials: list[Trial], max_scored_pairs: float
    ) -> tuple[list[Trial], Trial]:
        """Add trials until they bracket the goal. Return all of them, and the one whose recalls are most typical."""
        initial_refine_factor = runner.refine_factor
        typical_rate = math.log(_TYPICAL_MISS_FRACTION * (1 - self.target))
        for remaining_count in reversed(range(_MAX_GRIDS)):
            typical_trial = min(trials, key=lambda trial: abs(trial.log_miss_rate - typical_rate))
            goal = self._compute_goal(runner, typical_trial, 2 * self.min_check_rows)
            is_short = remaining_count > 0 and trials[-1].log_miss_rate > goal
            has_plateaued = trials[-2].log_miss_rate - trials[-1].log_miss_rate < _MIN_LOG_MISS_STEP
            # With NN-descent, a lower probe factor than the grid's would save nothing.
            is_excessive = trials[0].log_miss_rate < goal - _MIN_LOG_MISS_STEP and not runner.is_refined
            if is_short and has_plateaued and self.job.is_knn and runner.refine_factor == initial_refine_factor:
                # Recall has plateaued in `probe_factor`, so increase `refine_factor`.
                runner.refine_factor *= _PLATEAU_REFINE_GROWTH
                trials = runner.run_grid(trials[0].probe_factor)
            elif is_short and trials[-1].scored_pairs <= max_scored_pairs:
                trials = trials + runner.run_grid(trials[-1].probe_factor * GRID_RATIO)
            elif is_excessive and remaining_count > 1:
                trials = runner.run_grid(trials[0].probe_factor / GRID_RATIO**runner.grid_steps) + trials
            else:
                break
        return trials, typical_trial

    def _choose_parameters(
        self, runner: TrialRunner, trials: list[Trial], typical_trial: Trial, max_scored_pairs: float
    ) -> TuningResult | ExactFallback:
        """Minimise the total cost. Checking more rows costs their exact joins, but allows a smaller margin."""
        truth, choices = runner.ground_truth, []
        for step in range(_CHECK_SIZE_STEPS):
            check_rows = round(self.min_check_rows * _CHECK_SIZE_RATIO**step)
            goal = self._compute_goal(runner, typical_trial, check_rows)
            estimate = _interpolate_trials(trials, goal)
            if estimate and estimate.scored_pairs <= max_scored_pairs and not self._find_check_obstacle(check_rows):
                check_cost = truth.scored_pairs * max(check_rows / self.match_rate, _STRATA_ROW_COUNT)
                cost = estimate.scored_pairs * self.job.plan.left_rows + check_cost
                choices.append(_Choice(cost, estimate.probe_factor, goal, check_rows))
        if not choices:
            obstacle = self._find_check_obstacle(self.min_check_rows)
            return ExactFallback(obstacle or "no search that reaches the recall costs much less than an exact join")
        choice = min(choices)
        miss_factor = min(1, math.exp(choice.goal - typical_trial.log_miss_rate))
        return TuningResult(
            SearchParameters(choice.probe_factor, runner.refine_factor),
            truth.exact_thresholds,
            recall_test.select_stake(1 - (1 - typical_trial.recalls) * miss_factor, self.target),
            self._choose_draw_sizes(choice.check_rows, choice.cost / max(truth.scored_pairs, 1)),
            runner.is_refined,
            runner.probe_ramp,
        )

    def _choose_draw_sizes(self, check_rows: int, retry_rows: float) -> list[int]:
        """Return the draws that cost much less than another attempt, which equals `retry_rows` exact rows."""
        job = self.job
        sizes = np.ceil(np.array(_DRAW_MULTIPLES) * check_rows / self.match_rate)
        max_value_rows = _MAX_DRAWN_VALUES_PER_PAIR * job.layout.max_pairs / job.plan.dimensions
        max_rows = min(retry_rows / 2, max_value_rows, get_max_checked_rows(job))
        draw_count = max(np.count_nonzero(np.cumsum(sizes) <= max_rows), _MIN_DRAW_COUNT)
        draw_sizes: list[int] = sizes[:draw_count].astype(int).tolist()
        if not DataShards(job).fits_in_cache:  # a pass over the shards costs far more than the rows
            return [sum(draw_sizes[:_MIN_DRAW_COUNT]), *draw_sizes[_MIN_DRAW_COUNT:]]
        return draw_sizes

    def _tune_for_rare_matches(self) -> TuningResult | ExactFallback:
        """Find a probe factor that misses nothing, which takes fewer rows to prove than a recall near the target."""
        job, fallback = self.job, ExactFallback("too few rows have a match for the recall to be checked cheaply")
        matched_rows = recall_test.compute_min_row_count(self.target, recall_test.get_attempt_risk(0))
        row_count, max_rows = matched_rows / self.match_rate, _RARE_CHECK_FRACTION * job.plan.left_rows
        if job.is_knn or not job.plan.is_in_memory or row_count > _RARE_CHECK_TOLERANCE * max_rows:
            return fallback
        runner = self._create_runner(SamplePurpose.RARE_MATCH_TUNING, math.ceil(row_count / _RARE_SAMPLE_DIVISOR), 1.0)
        for step in range(runner.grid_steps):  # one at a time, since the first nearly always suffices
            (trial,) = runner.run_grid(_RARE_MIN_PROBE_FACTOR * GRID_RATIO**step, step_count=1)
            row_count = matched_rows * len(runner.sample) / max(len(trial.recalls), 1e-9)
            is_cheap = trial.scored_pairs < runner.ground_truth.scored_pairs / _RARE_MIN_SPEEDUP
            if (trial.recalls == 1).all() and is_cheap and row_count <= max_rows:
                return TuningResult(
                    SearchParameters(trial.probe_factor),
                    runner.ground_truth.exact_thresholds,
                    recall_test.select_stake(trial.recalls, self.target),
                    [math.ceil(row_count * fraction) for fraction in _RARE_DRAW_FRACTIONS],
                )
        return fallback


def tune_search(
    executor: Executor, job: JobContext, chunks: list[Chunk], target: float, counters: WorkCounters
) -> TuningResult | ExactFallback:
    """Return the parameters that reach recall `target` on samples of the left `chunks`, or why to run exactly."""
    if target >= 1:
        return ExactFallback("a recall of 1 cannot be proved by sampling")
    if not job.layout.has_left_cells:
        return ExactFallback("one side is so small that a scan costs less than tuning")
    if not job.method.traits.is_tunable:
        return ExactFallback(f"the approximate search of method {job.method.name} is no faster than its exact one")
    return _Tuner(executor, job, chunks, target, counters).run()
