"""Run netjoin's command, and detect whether a run compiled kernels."""

import os
import shlex
import subprocess
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from benchmarks.harness.worker import REPOSITORY_ROOT

CLUSTER_FILE = REPOSITORY_ROOT / "cluster.yaml"
CACHE_VARIABLE = "NETJOIN_CACHE_DIR"


@dataclass(frozen=True)
class ProcessOutput:
    stdout: str
    peak_bytes: int


def build_command(subcommand: str, arguments: Iterable[Path], options: dict[str, Any]) -> list[str]:
    """Translate the Python API's keyword `options` to flags. Filters must be strings, and None is omitted."""
    command = [Path(sysconfig.get_path("scripts")) / "netjoin", *subcommand.split(), *arguments]
    for option, value in options.items():
        if option == "filters":
            command += [f"--{side}-filter={text}" for side, texts in value.items() for text in texts]
        elif value is not None:
            text = (":" if option == "keep" else ",").join(value) if isinstance(value, list | tuple) else value
            command.append(f"--{option.replace('_', '-')}={text}")
    return [str(argument) for argument in command]


def run_process(command: list[str], environment: dict[str, str] | None = None) -> ProcessOutput:
    """Linux initializes a child's peak RSS to its parent's, so the caller must not have held large data."""
    with (
        TemporaryFile("w+") as stderr,
        subprocess.Popen(
            command, env=os.environ | (environment or {}), stdout=subprocess.PIPE, stderr=stderr, text=True
        ) as process,
    ):
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            stderr.seek(0)
            raise RuntimeError(f"{shlex.join(command)} failed:\n{stderr.read()}")
    return ProcessOutput(stdout, usage.ru_maxrss * 1024)


def configure_kernel_cache(data_directory: Path) -> None:
    """Give worker processes a kernel cache that no other program writes to, unless the user has chosen one."""
    os.environ.setdefault(CACHE_VARIABLE, str(data_directory / "kernels"))


def count_cached_kernels(cache_directory: Path | None = None) -> int:
    """The count grows when any process compiles a kernel, be it the command or a cluster's worker."""
    return sum(len(names) for _, _, names in os.walk(cache_directory or os.environ[CACHE_VARIABLE]))
