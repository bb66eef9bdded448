"""netjoin's time relative to its baselines, as a table row."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.harness.case import Row
from benchmarks.harness.timing import Measurement, StageTimer, time_call


@dataclass(frozen=True)
class Baseline:
    """A competitor that runs in this process.

    `build` is timed in full, and its result, if there is a `build`, is the argument of `search`. `search` handles
    `query_fraction` of the queries, and its time is extrapolated.
    """

    search: Callable[..., Any]
    query_fraction: float = 1.0
    build: Callable[[], Any] | None = None

    def measure(self, label: str) -> tuple[Measurement, Any]:
        timer = StageTimer()
        with timer.time_stage("build"):
            arguments = [self.build()] if self.build else []
        with timer.time_stage("search", self.query_fraction):
            result = self.search(*arguments)
        return timer.to_measurement(label), result


def compare_in_process(
    run_netjoin: Callable[[], Any], baselines: dict[str, Baseline], target: float
) -> tuple[Row, dict[str, Any]]:
    """Return the row and each result by label, netjoin's under "netjoin". The caller warms up the kernels."""
    seconds, result = time_call(run_netjoin)
    measurements, results = [], {"netjoin": result}
    for label, baseline in baselines.items():
        measurement, results[label] = baseline.measure(label)
        measurements.append(measurement)
    return build_comparison_row(Measurement("netjoin", seconds), measurements, target), results


def build_comparison_row(
    subject: Measurement | None, baselines: list[Measurement], target: float | None, violation: str | None = None
) -> Row:
    """`target` is the minimum speed-up of `subject` over the fastest baseline, or None if speed is not judged.

    `violation` names a guarantee that `subject` broke, which misses the target at any speed.
    """
    baselines = sorted(baselines, key=lambda baseline: baseline.seconds)
    fastest = baselines[0] if baselines else None
    speedup = fastest.seconds / subject.seconds if subject and fastest else None
    if violation:
        verdict = f"**missed** ({violation})"
    elif not subject or (target and not fastest):
        verdict = "not compared"
    else:
        verdict = "met" if not target or speedup >= target else "**missed**"
    cells = {
        "netjoin s": format_seconds(subject),
        "baseline": fastest.label if fastest else "",
        "baseline s": format_seconds(fastest),
        "speed-up": f"{speedup:.2f}x" if speedup else "",
        "target": f"{target:.3g}x" if target else "",
        "verdict": verdict,
        "other baselines": ", ".join(f"{other.label} {format_seconds(other)}" for other in baselines[1:]),
    }
    details = {"netjoin": subject and asdict(subject), "baselines": [*map(asdict, baselines)], "speedup": speedup}
    return Row(cells, details)


def format_seconds(measurement: Measurement | None) -> str:
    if not measurement:
        return ""
    prefix, seconds = "~" if measurement.extrapolated else "", measurement.seconds
    return f"{prefix}{seconds:.3g}" if seconds < 100 else f"{prefix}{seconds:,.0f}"
