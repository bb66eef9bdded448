"""Call functions in a fresh interpreter, so that no library inherits another's thread pools or peak memory.

`multiprocessing` cannot do this for a different Python version: it passes the parent's `sys.path` to the child.
"""

import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


class Worker:
    """A child process that starts on the first call, and again on the first call after a failure."""

    def __init__(self, python: str | Path = sys.executable) -> None:
        self.python = python
        self.process: subprocess.Popen | None = None

    def start(self) -> None:
        self.connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            self.process = subprocess.Popen(
                [self.python, "-m", __name__, str(descriptor)],
                cwd=REPOSITORY_ROOT,
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                process_group=0,
            )

    def call[Result](self, function: Callable[..., Result], *args: Any, timeout: float | None = None) -> Result:
        """`function`, `args` and the result must be picklable. A failure kills the worker and its own children."""
        if not self.process:
            self.start()
        try:
            self.connection.send((function, args))
            if not self.connection.poll(timeout):
                raise TimeoutError(f"{function.__name__} did not return within timeout={timeout:g} s.")
            result, error = self.connection.recv()
            if error:
                raise RuntimeError(f"{function.__name__} failed in a worker process:\n{error}")
        except BaseException:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.close()
            raise
        return result

    def close(self) -> None:
        if self.process:
            self.connection.close()
            self.process.wait()
            self.process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def serve_calls(connection: Connection) -> None:
    while True:
        try:
            function, args = connection.recv()
        except EOFError:
            return
        try:
            connection.send((function(*args), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


if __name__ == "__main__":
    serve_calls(Connection(int(sys.argv[1])))
