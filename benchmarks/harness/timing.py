"""The one timer, and the measurement that it produces."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

type Parameters = dict[str, Any]


@dataclass(frozen=True)
class Measurement:
    """One library's time on one job. `extrapolated` means that part of it was measured on fewer rows."""

    label: str
    seconds: float
    recall: float | None = None
    stage_seconds: dict[str, float] = field(default_factory=dict)
    parameters: Parameters = field(default_factory=dict)
    extrapolated: bool = False
    peak_bytes: int | None = None


class StageTimer:
    """Wall time by stage. Timing a stage again replaces its time."""

    def __init__(self) -> None:
        self.stage_seconds: dict[str, float] = {}
        self.row_fractions: dict[str, float] = {}

    @contextmanager
    def time_stage(self, stage: str, row_fraction: float = 1.0) -> Iterator[None]:
        """The block processes `row_fraction` of the rows, and its time is extrapolated linearly to all of them."""
        start = perf_counter()
        yield
        self.stage_seconds[stage] = (perf_counter() - start) / row_fraction
        self.row_fractions[stage] = row_fraction

    def to_measurement(self, label: str, **fields: Any) -> Measurement:
        stages, extrapolated = dict(self.stage_seconds), min(self.row_fractions.values()) < 1
        return Measurement(label, sum(stages.values()), stage_seconds=stages, extrapolated=extrapolated, **fields)


def time_call[Result](function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> tuple[float, Result]:
    """Return the seconds that the call took, and its result."""
    timer = StageTimer()
    with timer.time_stage("call"):
        result = function(*args, **kwargs)
    return timer.stage_seconds["call"], result
