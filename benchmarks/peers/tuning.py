"""Find a peer's fastest parameters that reach a target recall. Tuning does not count towards the peer's time."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil, log

from benchmarks.harness.timing import Measurement, Parameters
from benchmarks.harness.workload import Workload
from benchmarks.peers.knn_search import KnnTrial
from benchmarks.peers.libraries import Peer

PRUNING_RATIO = 1.5  # a peer that is this much slower than the fastest one is not tuned further,
MIN_BUILD_COUNT = 2  # but only after this many of its indexes have been tried
WIDTH_TOLERANCE = 1.07  # search widths within this ratio take about the same time
REMEASURE_SECONDS = 1.5
MIN_MISS_RATE = 1e-4  # keeps the logarithm finite at recall 1


@dataclass
class TuningResult:
    """`best` is the fastest measurement that reached the recall, if any did before the peer was pruned."""

    best: Measurement | None = None
    pruned: bool = False
    history: list[Measurement] = field(default_factory=list)


def tune_peer(peer_name: str, workload: Workload, rival_seconds: dict[float, float]) -> dict[float, TuningResult]:
    """`rival_seconds` maps each target recall to the best time of the other peers. The recalls share each index."""
    trial = KnnTrial(peer_name, workload)
    build_grid = trial.peer.get_build_grid(trial.right.shape[1])
    trial.warm_up(build_grid[0] | trial.peer.search_grid[0] | {"search_width": trial.peer.min_search_width})
    results = {recall: TuningResult() for recall in sorted(rival_seconds)}
    for build_count, build_parameters in enumerate(build_grid, 1):
        trial.build_index(build_parameters)
        history: list[Measurement] = []
        for recall, result in results.items():
            max_seconds = min(rival_seconds[recall], result.best.seconds) if result.best else rival_seconds[recall]
            candidate = tune_search(trial, build_parameters, history, recall, max_seconds)
            if candidate and candidate.seconds < PRUNING_RATIO * max_seconds:
                candidate = trial.remeasure(candidate, REMEASURE_SECONDS)
            if candidate and (not result.best or candidate.seconds < result.best.seconds):
                result.best = candidate
            result.pruned = not result.best or result.best.seconds > PRUNING_RATIO * rival_seconds[recall]
            result.history += history
        if build_count >= MIN_BUILD_COUNT and all(result.pruned for result in results.values()):
            break
    return results


def tune_search(
    trial: KnnTrial, build_parameters: Parameters, history: list[Measurement], recall: float, max_seconds: float
) -> Measurement | None:
    """Find the fastest search on the current index. `history` collects the measurements, so that none is repeated."""
    peer, best = trial.peer, None
    width = round(peer.guess_search_width() * (0.05 / (1 - recall)) ** (1 / peer.miss_exponent))
    for search_parameters in peer.search_grid:

        def measure_width(width: int, fixed: Parameters = build_parameters | search_parameters) -> Measurement:
            parameters = fixed | {"search_width": width}
            if cached := next((entry for entry in history if entry.parameters == parameters), None):
                return cached
            history.append(entry := trial.measure_sample(parameters))
            print(f"  {entry.label} {parameters}: {entry.seconds:.1f} s, recall {entry.recall:.3f}", file=sys.stderr)
            return entry

        candidate = find_min_search_width(measure_width, peer, width, recall, max_seconds)
        if best and not candidate:
            break
        if candidate and (not best or candidate.seconds < best.seconds):
            best, width = candidate, candidate.parameters["search_width"]
            max_seconds = min(max_seconds, candidate.seconds)
    return best


def find_min_search_width(
    measure_width: Callable[[int], Measurement], peer: Peer, width: int, recall: float, max_seconds: float
) -> Measurement | None:
    """Bracket the minimum search width that reaches `recall`. Return None if it would take over `max_seconds`.

    The miss rate is roughly a power of the width, so each step is a secant step in log-log space.
    """
    low, high, exponent = peer.min_search_width - 1, sys.maxsize, peer.miss_exponent
    passing, previous_width, previous_miss_rate = None, None, None
    while True:
        measurement = measure_width(width)
        miss_rate = max(1 - measurement.recall, MIN_MISS_RATE)
        if previous_width:
            exponent = log(previous_miss_rate / miss_rate) / log(width / previous_width)
        previous_width, previous_miss_rate = width, miss_rate
        step_ratio = min(max((miss_rate / (1 - recall)) ** (1 / max(exponent, 0.3)), 0.5), 3)
        if measurement.recall >= recall:
            high, passing = width, measurement
            if step_ratio * WIDTH_TOLERANCE > 1:
                return passing
        else:
            has_plateaued = exponent < 0.1 and width > 2 * low
            if not passing and (measurement.seconds > max_seconds or has_plateaued):
                return None
            low = width
        if high <= max(low + 1, low * WIDTH_TOLERANCE):
            return passing
        width = min(max(ceil(width * step_ratio * 1.02), low + 1), high - 1)
