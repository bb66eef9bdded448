"""Accounting for the allocations of an in-memory job whose sizes are not known when it is planned."""

from dataclasses import dataclass


class MemoryBudgetExceededError(Exception):
    """The job does not fit in memory, and must be restarted on disk. This never propagates to the user."""


@dataclass
class MemoryBudget:
    available_bytes: float  # infinite for a job on disk

    def check_available(self, byte_count: float) -> None:
        if byte_count > self.available_bytes:
            raise MemoryBudgetExceededError

    def reserve_bytes(self, byte_count: float) -> None:
        self.check_available(byte_count)
        self.available_bytes -= byte_count
