"""The scan, an IVF search: the back end filters the probed cells by their codes, and the rest is reranked exactly."""

from typing import override

from netjoin_workers.jit import Array
from netjoin_workers.methods.base import Method, MethodTraits
from netjoin_workers.methods.local_join import LocalJoin
from netjoin_workers.methods.scan import approximate, exact


class Scan(Method):
    name = "scan"

    @property
    @override
    def traits(self) -> MethodTraits:
        return MethodTraits(supports_codes_only=True)

    search_approximate = staticmethod(approximate.search_approximate)
    search_forwarded = staticmethod(approximate.search_forwarded)

    @staticmethod
    @override
    def search_exact(join: LocalJoin, query_indices: Array) -> None:
        join.counters.method_names.add(Scan.name)
        exact.search_shard(join, query_indices)
