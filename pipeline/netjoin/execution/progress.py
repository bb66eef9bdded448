"""Progress reporting for one stage."""

import sys
import threading
import time
from typing import Self

_BAR_DELAY_SECONDS = 1.0  # a shorter stage shows no bar
_REDRAW_INTERVAL_SECONDS = 0.2
# The interval between log lines is a fraction of the elapsed time, so that a long stage does not flood the log.
_LOG_INTERVAL_FRACTION = 0.1
_MIN_LOG_INTERVAL_SECONDS = 10.0
_MAX_LOG_INTERVAL_SECONDS = 300.0


class Progress:
    """A progress bar in a terminal or a notebook, and log lines elsewhere.

    With `enabled=None`, a short stage logs nothing. A separate thread writes the output, so a stage is shown even
    while its first task is running.
    """

    def __init__(self, stage: str, task_count: int, enabled: bool | None) -> None:
        self._stage = stage
        self._task_count = task_count
        self._completed_count = 0
        self._start_time = time.monotonic()
        self._stage_ended = threading.Event()
        self._logs_final_line = bool(enabled)
        self._thread = None
        if task_count and enabled is not False:
            is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
            self._thread = threading.Thread(target=self._draw_bar if is_interactive else self._log_lines, daemon=True)

    def __enter__(self) -> Self:
        if self._thread:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stage_ended.set()
        if self._thread:
            self._thread.join()

    def count_completed_task(self) -> None:
        """Add one task to the count. Not thread-safe."""
        self._completed_count += 1

    def _draw_bar(self) -> None:
        if self._stage_ended.wait(_BAR_DELAY_SECONDS):
            return
        from tqdm import tqdm

        with tqdm(
            desc=self._stage,
            total=self._task_count,
            initial=self._completed_count,
            unit="task",
            miniters=0,
            smoothing=0,
        ) as bar:
            while not self._stage_ended.wait(_REDRAW_INTERVAL_SECONDS):
                bar.update(self._completed_count - bar.n)
            bar.update(self._completed_count - bar.n)

    def _log_lines(self) -> None:
        has_ended = False
        while not has_ended:
            interval = max(_LOG_INTERVAL_FRACTION * (time.monotonic() - self._start_time), _MIN_LOG_INTERVAL_SECONDS)
            has_ended = self._stage_ended.wait(min(interval, _MAX_LOG_INTERVAL_SECONDS))
            if has_ended and not self._logs_final_line:
                return
            self._logs_final_line = True
            seconds = time.monotonic() - self._start_time
            message = (
                f"netjoin: {self._stage}: {self._completed_count:,} of {self._task_count:,} tasks in {seconds:.1f} s"
            )
            if 0 < self._completed_count < self._task_count and not has_ended:
                message += f", about {seconds * (self._task_count / self._completed_count - 1):.0f} s left"
            print(message, file=sys.stderr, flush=True)
