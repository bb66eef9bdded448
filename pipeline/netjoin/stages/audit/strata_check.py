"""Testing the recall of each stratum of left rows."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.execution import Executor
from netjoin.job.context import JobContext
from netjoin.job.memory_limits import get_max_checked_rows
from netjoin.job.query_sample import CheckedRows, QuerySample
from netjoin.job.records import PartitionOutput
from netjoin.job.results import MAX_ROW_MATCHES, ResultPartition, TooManyMatchesError
from netjoin.job.strata.definition import ADDED, Stratum, define_strata
from netjoin.planning import recall_test
from netjoin.stages.audit.sequential_test import SequentialTest
from netjoin.stages.audit.strata_sampling import draw_rows, sample_features
from netjoin_workers.methods.local_join import WorkCounters
from netjoin_workers.topk.matches import Matches

_MAX_DRAWN_FRACTION = 0.3  # of a stratum's rows: drawing more costs more than a repair
_MAX_ROUNDS = 8
# One miss loses the whole stake at k=1, and little of it where a row has several true matches.
_STAKE_FOR_FEW_MATCHES = 0.7
_STAKE_FOR_MANY_MATCHES = 0.95
_MANY_MATCHES = 5


@dataclass
class StratumState:
    """A stratum, and the rows drawn from it since its last repair."""

    stratum: Stratum
    recalls: Array = field(default_factory=lambda: np.empty(0))
    matches_per_row: float = 1.0
    status: str | None = None  # None: it has not passed
    repair_count: int = 0

    def add_rows(self, checked: CheckedRows, mask: Array) -> None:
        recalls = checked.added_recalls if self.stratum == ADDED else checked.recalls
        self.recalls = np.append(self.recalls, recalls[mask])
        if mask.any():
            self.matches_per_row = max(self.matches_per_row, float(checked.match_counts[mask].mean()))

    def record_repair(self, is_exact: bool) -> None:
        self.recalls = np.empty(0)
        self.repair_count += 1
        self.status = "exact" if is_exact else None


class _DrawRequest(NamedTuple):
    state: StratumState
    row_count: float


def _load_matches(task: tuple[JobContext, ResultPartition, Array]) -> Matches:
    job, partition, row_ids = task
    matches = partition.load(job.store)
    if not job.is_knn and matches.find_ranges(row_ids)[1].max() > MAX_ROW_MATCHES:
        raise TooManyMatchesError
    matches = matches.select_rows(row_ids)
    return matches._replace(left_rows=row_ids[matches.left_rows])


@dataclass
class StrataChecker:
    """Draws rows from strata, and compares their matches with the ground truth."""

    executor: Executor
    job: JobContext  # of the attempt that stored the features
    shards: PartitionOutput
    first_added_row: int | None  # of the right rows that an index holds outside its shards
    uniform_rows: CheckedRows  # that proved the mean recall
    counters: WorkCounters
    _batch_count: int = field(default=0, init=False)

    def create_states(self) -> list[StratumState]:
        """Define the strata, each with the rows of `uniform_rows` that fall in it."""
        rows = self.uniform_rows
        sampled, features = sample_features(self.executor, self.job, self.shards.query_shards, rows.row_ids)
        states = [StratumState(stratum) for stratum in define_strata(sampled)]
        if self.first_added_row is not None:
            states.append(StratumState(ADDED))
        for state in states:
            state.add_rows(rows, state.stratum.select_rows(features))
        return states

    def test_strata(self, states: list[StratumState], partitions: list[ResultPartition], attempt: int) -> None:
        """Draw rows until each stratum has passed, or costs too many draws and so keeps the status None."""
        options, recalls = self.job.options, self.uniform_rows.recalls
        assert options.recall is not None
        has_many_matches = options.radius is None and (options.k or 0) >= _MANY_MATCHES
        test = SequentialTest(
            target=recall_test.get_stratum_target(options.recall),
            risk=recall_test.get_attempt_risk(attempt),
            stake=_STAKE_FOR_MANY_MATCHES if has_many_matches else _STAKE_FOR_FEW_MATCHES,
            prior_recalls=recalls[~np.isnan(recalls)],
        )
        for round_index in range(_MAX_ROUNDS + 1):
            requests = []
            for state in states:
                state.status = test.get_status(state.stratum, state.recalls)
                if state.status is None and round_index < _MAX_ROUNDS:
                    row_count = test.estimate_row_count(state.stratum, state.recalls)
                    if row_count <= self._get_max_row_count(state.stratum):
                        missing_count = row_count - len(state.recalls)
                        # The count drawn is Poisson, so one standard deviation is added.
                        requests.append(_DrawRequest(state, missing_count + math.sqrt(missing_count)))
            states = [request.state for request in requests]
            for batch in self._split_requests(requests):
                self._check_batch(batch, partitions)

    def _get_max_row_count(self, stratum: Stratum) -> float:
        """Return the draws beyond which a repair is cheaper."""
        job, fraction = self.job, stratum.fraction
        if stratum == ADDED and job.prebuilt_shards:
            added_shards = self.shards.data_shards[job.prebuilt_shard_count :]
            fraction = sum(shard.row_count for shard in added_shards) / job.plan.right_rows
        return _MAX_DRAWN_FRACTION * fraction * job.plan.left_rows

    def _split_requests(self, requests: list[_DrawRequest]) -> list[list[_DrawRequest]]:
        """Return batches whose rows and true matches fit in the driver's memory."""
        batches: list[list[_DrawRequest]] = []
        batch_weight, max_row_count = math.inf, max(get_max_checked_rows(self.job), 1)
        for state, row_count in requests:
            # Weights are fractions of one batch. Under a radius, a dense stratum has more matches than the plan's mean.
            match_ratio = max(state.matches_per_row / max(self.job.layout.matches_per_row, 1), 1)
            request_weight = row_count * min(match_ratio / max_row_count, 1)
            part_count = math.ceil(request_weight)
            for _ in range(part_count):
                batch_weight += request_weight / part_count
                if batch_weight > 1:
                    batches.append([])
                    batch_weight = request_weight / part_count
                batches[-1].append(_DrawRequest(state, row_count / part_count))
        return batches

    def _check_batch(self, requests: list[_DrawRequest], partitions: list[ResultPartition]) -> None:
        self._batch_count += 1
        executor, job = self.executor, self.job
        strata = [(state.stratum, row_count) for state, row_count in requests]
        if not (drawn := draw_rows(executor, job, self.shards.query_shards, strata, self._batch_count)):
            return
        points, request_indices = drawn
        sample, row_ids = QuerySample.save(job, f"strata-{self._batch_count}", points), np.unique(points.row_ids)
        tasks = []
        for partition in partitions:
            start, stop = np.searchsorted(row_ids, [partition.start, partition.stop])
            if start < stop:
                tasks.append((job, partition, row_ids[start:stop]))
        if len({partition.start for _, partition, _ in tasks}) < len(tasks):  # one row's matches fill several
            raise TooManyMatchesError
        matches = Matches.concatenate(executor.map("stratify", _load_matches, tasks))
        checked = sample.check_matches(executor, matches, self.first_added_row, self.counters)
        # The sample has its own order. A row that was drawn twice has the same recall both times.
        order = np.argsort(checked.row_ids)
        checked = checked.take(order[np.searchsorted(checked.row_ids, points.row_ids, sorter=order)])
        for request_index, request in enumerate(requests):
            request.state.add_rows(checked, request_indices == request_index)
