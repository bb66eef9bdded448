"""The nearest-neighbour join for Parquet."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from netjoin.errors import NetjoinError

if TYPE_CHECKING:
    from netjoin import embed, methods, metrics
    from netjoin.api import audit, dedup, join, open, plan
    from netjoin.index import Index
    from netjoin.inputs import Csv
    from netjoin.output.result import Result
    from netjoin.planning.plan import Plan
    from netjoin.shapes import Balls, Flats, Lines, Segments

__all__ = [
    "Balls",
    "Csv",
    "Flats",
    "Index",
    "Lines",
    "NetjoinError",
    "Plan",
    "Result",
    "Segments",
    "audit",
    "dedup",
    "embed",
    "join",
    "methods",
    "metrics",
    "open",
    "plan",
]

# Imported on first use, so that `netjoin --help` does not wait for Numba.
_NAMES_BY_MODULE = {
    "api": ("audit", "dedup", "join", "open", "plan"),
    "index": ("Index",),
    "inputs": ("Csv",),
    "planning.plan": ("Plan",),
    "output.result": ("Result",),
    "shapes": ("Balls", "Flats", "Lines", "Segments"),
}


def __getattr__(name: str) -> Any:
    if name in ("embed", "methods", "metrics"):
        return import_module(f"netjoin.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"netjoin.{module}"), name)
    raise AttributeError(f"module 'netjoin' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
