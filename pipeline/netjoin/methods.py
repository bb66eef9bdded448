"""The classes that `method` accepts. Their constructor arguments are the method's options."""

from typing import Any

from netjoin.request.plugin_lookup import load_plugin_class
from netjoin_workers.methods import METHODS

__all__ = list(METHODS.names_by_class)


def __getattr__(name: str) -> Any:
    return load_plugin_class(METHODS, __name__, name)


def __dir__() -> list[str]:
    return __all__
