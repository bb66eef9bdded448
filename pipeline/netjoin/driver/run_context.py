"""The state of one run of the pipeline on the driver."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from netjoin.execution import Executor
from netjoin.planning.resources import Resources
from netjoin.storage import Store
from netjoin.storage.memory_budget import MemoryBudget, MemoryBudgetExceededError

_ALWAYS_REPORTED_STAGES = "read", "plan", "partition", "search", "certify", "reduce", "audit"


class RunContext:
    """Where a run's tasks execute and store their tables, and the seconds that each stage has taken."""

    def __init__(self, executor: Executor, store: Store, resources: Resources, output_directory: str | None) -> None:
        self.executor = executor
        self.store = store
        self.resources = resources
        self.output_directory = output_directory  # None: the result stays in memory
        self.budget = MemoryBudget(resources.unplanned_bytes if resources.in_memory else math.inf)
        self.stage_seconds = dict.fromkeys(_ALWAYS_REPORTED_STAGES, 0.0)

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Add the block's seconds to `report["stages"][name]`. If it exceeds `budget`, empty the store."""
        start = time.perf_counter()
        try:
            yield
        except MemoryBudgetExceededError:
            self.store.remove("")  # the job that restarts on disk needs the memory
            self.store.clear_cache()
            raise
        self.stage_seconds[name] = self.stage_seconds.get(name, 0.0) + time.perf_counter() - start

    def clear_caches(self) -> None:
        self.executor.broadcast(self.store.clear_cache)
