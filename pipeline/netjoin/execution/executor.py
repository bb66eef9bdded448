"""The interface through which stages run tasks."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol


class Executor(Protocol):
    """Runs the tasks of one job."""

    thread_count: int
    """The number of tasks that run concurrently."""
    threads_per_worker: int
    in_process: bool
    """Whether tasks share the driver's memory."""
    memory_bytes: int
    """The memory limit of this machine, or of the smallest worker. Free memory would make plans irreproducible."""

    def map[Spec, Outcome](
        self, stage: str, function: Callable[[Spec], Outcome], specs: Sequence[Spec]
    ) -> list[Outcome]:
        """Call the module-level `function` on each spec, and return the outcomes in the order of `specs`.

        Tasks start in order. If any fail, raise the exception of the one with the lowest index.
        """

    def broadcast(self, function: Callable[..., object], *args: Any) -> None:
        """Call `function` once in every reachable worker process."""

    def check_shared_directory(self, directory: str) -> None:
        """Raise ClusterError unless every worker can read `directory` and has the driver's library versions."""
