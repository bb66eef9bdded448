"""Back ends: the hardware-specific comparison of a batch of queries with one shard."""

from functools import cache

from netjoin_workers.backends.base import AnyBackend
from netjoin_workers.backends.cpu import CpuBackend


@cache
def select_backend() -> AnyBackend:
    """Return the back end of this process. Each worker selects its own, so a cluster may mix hardware."""
    return CpuBackend()
