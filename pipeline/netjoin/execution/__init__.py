"""Task executors: a thread pool in this process, or a Dask cluster."""

from netjoin.execution.executor import Executor
from netjoin.execution.factory import open_executor
from netjoin.execution.threads import raise_if_cancelled

__all__ = ["Executor", "open_executor", "raise_if_cancelled"]
