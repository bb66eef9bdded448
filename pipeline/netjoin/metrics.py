"""The classes that `metric` accepts. Their constructor arguments are the metric's options."""

from typing import Any

from netjoin.request.plugin_lookup import load_plugin_class
from netjoin_workers.spaces import SPACES

__all__ = list(SPACES.names_by_class)


def __getattr__(name: str) -> Any:
    return load_plugin_class(SPACES, __name__, name)


def __dir__() -> list[str]:
    return __all__
