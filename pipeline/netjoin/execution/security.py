"""Secure defaults for a cluster that netjoin starts: a Dask port runs code for whoever can connect to it."""

import inspect
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import dask
from distributed import LocalCluster, Security

_LOOPBACK = "127.0.0.1"
_PRIVATE_HTTP_ADDRESS = f"{_LOOPBACK}:0"  # Dask serves HTTP even without a dashboard, by default on every interface
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": _PRIVATE_HTTP_ADDRESS}


def get_http_config(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return Dask settings that disable the unauthenticated log and call stack routes, unless there is a dashboard."""
    sections = kwargs, kwargs.get("scheduler_options") or {}, kwargs.get("scheduler_kwargs") or {}
    if any(section.get("dashboard_address") for section in sections):
        return {}
    return {f"distributed.{role}.http.routes": ["distributed.http.health"] for role in ("scheduler", "worker")}


def add_secure_defaults(cluster_class: Any, kwargs: dict[str, Any], stack: ExitStack) -> dict[str, Any]:
    """Return `kwargs` for `cluster_class` with defaults added that enable TLS and bind HTTP to loopback."""
    if isinstance(cluster_class, type) and issubclass(cluster_class, LocalCluster):
        return _add_local_defaults(kwargs | {"security": _choose_security(kwargs)})
    if job_class := getattr(cluster_class, "job_cls", None):  # dask-jobqueue, which need not be installed
        config = dask.config.get(f"jobqueue.{kwargs.get('config_name') or job_class.default_config_name()}", {})
        return _add_jobqueue_defaults(kwargs | {"security": _choose_security(kwargs)}, config, stack)
    if "scheduler_options" in inspect.signature(cluster_class).parameters:
        private_http = {"dashboard_address": _PRIVATE_HTTP_ADDRESS}
        return kwargs | {"scheduler_options": private_http | kwargs.get("scheduler_options", {})}
    return kwargs


def _choose_security(kwargs: dict[str, Any]) -> Security | None:
    """Return credentials from `kwargs` or Dask's configuration, else temporary ones; None if `kwargs` disable TLS."""
    security = kwargs.get("security")
    if isinstance(security, dict):
        return Security(**security)
    protocol = kwargs.get("protocol") or str(kwargs.get("host")).rpartition("://")[0] or "tls"
    if security is False or (security is None and not protocol.startswith(("tls", "wss"))):
        return None
    configured = Security(require_encryption=True)
    has_certificate = configured.get_tls_config_for_role("scheduler")["cert"]
    selected: Security = configured if has_certificate and not security else Security.temporary()
    return selected


def _add_local_defaults(kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {} if "interface" in kwargs else {"host": _LOOPBACK}
    if "://" not in str(kwargs.get("host")):
        defaults["protocol"] = "tls://" if kwargs["security"] else "tcp://"
    scheduler_kwargs = kwargs.get("scheduler_kwargs") or {}
    if not (kwargs.get("dashboard_address") or scheduler_kwargs.get("dashboard_address")):
        kwargs = kwargs | {"scheduler_kwargs": _NO_DASHBOARD | scheduler_kwargs}
    return defaults | kwargs


def _add_jobqueue_defaults(kwargs: dict[str, Any], config: dict[str, Any], stack: ExitStack) -> dict[str, Any]:
    def get_setting(name: str) -> Any:
        return kwargs.get(name) or dask.config.get(name, None, config=config)

    scheduler_options = get_setting("scheduler_options") or {}
    worker_arguments = get_setting("worker_extra_args") or []
    if not scheduler_options.get("dashboard_address"):
        scheduler_options = scheduler_options | _NO_DASHBOARD
        worker_arguments = ["--no-dashboard", "--dashboard-address", _PRIVATE_HTTP_ADDRESS, *worker_arguments]
    kwargs = kwargs | {"scheduler_options": scheduler_options, "worker_extra_args": worker_arguments}
    if kwargs["security"] and not get_setting("shared_temp_directory"):
        # Workers read their key from a file, and the home directory is the one most often mounted on every node.
        parent = Path.home() if os.access(Path.home(), os.W_OK) else Path.cwd()
        kwargs["shared_temp_directory"] = stack.enter_context(tempfile.TemporaryDirectory("", ".netjoin-tls-", parent))
    return kwargs
