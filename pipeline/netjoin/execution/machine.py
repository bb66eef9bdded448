"""The memory that this process may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def get_memory_limit() -> int:
    """Return the machine's memory, or its cgroup's limit if that is lower."""
    return min(
        [int(psutil.virtual_memory().total), *read_cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]
    )


def read_cgroup_limits(membership_file: Path, mount_point: Path) -> Iterator[int]:
    """Yield the memory limits of a process's cgroups and of their ancestors, on which batch schedulers set limits."""
    for line in membership_file.read_text().splitlines() if membership_file.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, limit_file = (
            (mount_point / "memory", "memory.limit_in_bytes") if controllers else (mount_point, "memory.max")
        )
        cgroup = Path(name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((root / directory / limit_file).read_text())
