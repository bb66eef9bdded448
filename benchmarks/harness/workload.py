"""A vector join over Parquet files (`Workload`), and one way to run it with netjoin (`Job`)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

type Interface = Literal["parquet", "numpy", "pandas", "command", "cluster", "client", "first run"]


@dataclass(frozen=True)
class Workload:
    """`left` and `right` name data sets in `directory`. Without `right` it is a self-join.

    Exactly one of `k` and `radius` is set. Rows match only if they differ in `unequal_column`, and if the column
    "split" of both equals `split`. `dedup_groups` makes it a deduplication. Ground truth covers `sample_size` rows.
    """

    directory: Path
    left: str
    right: str | None = None
    metric: str = "euclidean"
    k: int | None = 10
    radius: float | None = None
    by: str | None = None
    unequal_column: str | None = None
    split: str | None = None
    columns: tuple[str, ...] = ()
    how: Literal["left", "semi", "anti", "mutual"] | None = None
    dedup_groups: Literal["greedy", "connected"] | None = None
    sample_size: int = 1000

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of `netjoin.join` or `netjoin.dedup`."""
        options = {
            "metric": self.metric,
            "k": self.k,
            "radius": self.radius,
            "by": self.by,
            "where": self.unequal_column and f"{self.unequal_column} != {self.unequal_column}",
            "filters": self.split and {side: [f"split == {self.split}"] for side in ("left", "right")},
            "columns": list(self.columns),
            "how": self.how,
            "groups": self.dedup_groups,
        }
        return {option: value for option, value in options.items() if value}

    @property
    def squared_radius(self) -> float:
        """The squared Euclidean radius; for cosine, between unit vectors."""
        return 2 * self.radius if self.metric == "cosine" else self.radius**2

    @property
    def paths(self) -> list[Path]:
        """The left file, then the right file if there is one."""
        return [self.directory / f"{name}.parquet" for name in (self.left, self.right) if name]

    @property
    def name(self) -> str:
        """Also the key of cached ground truth and of tuned peer parameters."""
        sides = f"{self.left} x {self.right}" if self.right else f"{self.left} self"
        details = {"k": self.k != 10 and self.k, "radius": self.radius, "by": self.by, "unequal": self.unequal_column}
        details |= {"split": self.split, "columns": ",".join(self.columns), "how": self.how, "dedup": self.dedup_groups}
        return " ".join([sides, *(f"{key}={value}" for key, value in details.items() if value)])


@dataclass(frozen=True)
class Job:
    """The job's time is the median of `repeats` runs, after a warm-up on the first `warm_up_rows` of each input."""

    workload: Workload
    recall: float | None = None
    eps: float | None = None
    interface: Interface = "parquet"
    memory_limit_mb: int | None = None
    repeats: int = 1
    warm_up_rows: int = 30_000

    @property
    def accuracy_options(self) -> dict[str, float]:
        return {option: value for option, value in (("recall", self.recall), ("eps", self.eps)) if value}

    @property
    def options(self) -> dict[str, Any]:
        memory_options = {"memory_limit": f"{self.memory_limit_mb}MB"} if self.memory_limit_mb else {}
        return self.workload.options | self.accuracy_options | memory_options

    @property
    def name(self) -> str:
        parts = [f"{option}={value:g}" for option, value in self.accuracy_options.items()] or ["exact"]
        if self.interface != "parquet":
            parts.append(self.interface)
        if self.memory_limit_mb:
            parts.append(f"under {self.memory_limit_mb} MB")
        return " ".join([self.workload.name, *parts])
