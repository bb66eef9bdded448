"""Start the cluster that a cluster file describes."""

import importlib
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from netjoin.errors import ClusterError
from netjoin.execution.cluster_file import ClusterFile
from netjoin.execution.security import add_secure_defaults


def start_cluster(settings: ClusterFile, path: Path, stack: ExitStack) -> Any:
    """Return a running cluster, which `stack` closes."""
    stack.callback(_restore_environ, dict(os.environ))  # a nanny sets its workers' variables in this process too
    try:
        cluster_class = getattr(importlib.import_module(settings.module), settings.class_name)
    except (ImportError, AttributeError) as error:
        raise ClusterError(
            f"{path} names {settings.module}.{settings.class_name}: {error}. Install or correct it."
        ) from error
    try:
        cluster = cluster_class(*settings.args, **add_secure_defaults(cluster_class, settings.kwargs, stack))
        stack.callback(cluster.close)
        if settings.scale is not None:
            cluster.scale(settings.scale)
    except Exception as error:
        raise ClusterError(
            f"The cluster in {path} did not start ({type(error).__name__}: {error.__cause__ or error}). Check its "
            "'kwargs'. A script that starts processes must also join under `if __name__ == '__main__':`."
        ) from error
    return cluster


def _restore_environ(saved_environ: dict[str, str]) -> None:
    for name in os.environ.keys() - saved_environ.keys():
        del os.environ[name]
    os.environ.update(saved_environ)
