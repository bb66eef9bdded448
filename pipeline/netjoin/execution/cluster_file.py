"""Read a cluster.yaml. Its keys extend those of dask-ctl."""

import difflib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from netjoin.errors import ClusterError

WORKER_TIMEOUT_SECONDS = 120

_TYPES_BY_KEY: dict[str, tuple[type, ...]] = {
    "version": (int,),
    "module": (str,),
    "class": (str,),
    "args": (list,),
    "kwargs": (dict,),
    "scale": (int,),
    "address": (str,),
    "security": (dict,),
    "config": (dict,),
    "timeout": (int, float),
}
_START_KEYS = {"module", "class", "args", "kwargs", "scale"}
_CONNECT_KEYS = {"address", "security"}


@dataclass(frozen=True)
class ClusterFile:
    """Either a cluster class to start, or the address of a running scheduler."""

    module: str = ""
    class_name: str = ""
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    scale: int | None = None
    address: str | None = None
    security: dict[str, Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    timeout: float = WORKER_TIMEOUT_SECONDS


def read_cluster_file(path: Path) -> ClusterFile:
    """Parse and validate the file, without importing anything that it names."""
    try:
        settings = yaml.safe_load(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ClusterError(
            f"Cannot read the cluster file {path}: {' '.join(str(error).split())}. "
            "`cluster` takes a YAML file, a scheduler's address or a Client."
        ) from error
    if not isinstance(settings, dict):
        settings = {}
    for key, value in settings.items():
        if key not in _TYPES_BY_KEY:
            suggestions = difflib.get_close_matches(str(key), _TYPES_BY_KEY, n=1) or _TYPES_BY_KEY
            raise ClusterError(
                f"{path} has the unknown key {key!r}. Did you mean {' or '.join(map(repr, suggestions))}?"
            )
        if type(value) not in _TYPES_BY_KEY[key]:
            raise ClusterError(
                f"In {path}, {key!r} is {value!r}. It must be of type {_TYPES_BY_KEY[key][-1].__name__}."
            )
    if (version := settings.pop("version", 1)) != 1:
        raise ClusterError(f"{path} has the unsupported version {version}. Use 'version: 1'.")
    keys = set(settings)
    starts_cluster = {"module", "class"} <= keys and not keys & _CONNECT_KEYS
    connects_to_cluster = "address" in keys and not keys & _START_KEYS
    if not starts_cluster and not connects_to_cluster:
        raise ClusterError(
            f"{path} must give either 'module' and 'class' (with 'args', 'kwargs', 'scale') to start a cluster, "
            "or 'address' (with 'security') to connect to one."
        )
    settings["class_name"] = settings.pop("class", "")
    settings["kwargs"] = {str(key).replace("-", "_"): value for key, value in settings.get("kwargs", {}).items()}
    return ClusterFile(**settings)
