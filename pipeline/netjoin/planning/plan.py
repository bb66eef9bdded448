"""The plan: every choice that the stages follow, the reason for it, and the projected cost."""

from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes, format_time

from netjoin.planning.layout import Layout
from netjoin.planning.projection import CostProjection
from netjoin_workers.geometry.statistics import SampleStatistics
from netjoin_workers.methods.base import Method

_WARNING_SECONDS = 24 * 3600


@dataclass(frozen=True, repr=False)
class Plan(CostProjection):
    """What a join will do, and what that is projected to cost."""

    mode: str  # "exact", "eps" or "recall"
    selected_method: Method
    partition: str  # the partitioner's name
    tile: str  # the microkernel's name
    store: str  # "memory" or "parquet"
    left_rows: int  # that can match
    right_rows: int
    dimensions: int
    measures: SampleStatistics | None  # None: planned without a sample
    layout: Layout
    reasons: dict[str, str]  # why each choice was made, by the choice's name

    @property
    def method(self) -> str:
        return self.selected_method.spec

    @property
    def is_in_memory(self) -> bool:
        return self.store == "memory"

    @property
    def warning(self) -> str | None:
        """The advice for an exact or eps join that is projected to take over a day."""
        if self.mode == "recall" or self.seconds < _WARNING_SECONDS:
            return None
        return (
            f"This join would take about {format_time(self.seconds)}. "
            f"With recall=0.95 it would take about {format_time(self.seconds_at_recall)}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return `report["plan"]`. Stored reports hold these keys, so they must not change."""
        return {
            "method": self.method,
            "mode": self.mode,
            "partition": self.partition,
            "tile": self.tile,
            "store": self.store,
            "left_rows": self.left_rows,
            "right_rows": self.right_rows,
            "dimensions": self.dimensions,
            "measures": self.measures and _statistics_to_dict(self.measures),
            "layout": self.layout.to_dict(),
            "shards": self.shards,
            "tasks": self.tasks,
            "files": self.files,
            "disk": self.disk,
            "bytes_moved": self.bytes_moved,
            "memory": self.memory,
            "driver_memory": self.driver_memory,
            "output_rows": self.output_rows,
            "seconds": self.seconds,
            "seconds_at_recall": self.seconds_at_recall,
            "reasons": dict(self.reasons),
        }

    def __repr__(self) -> str:
        lines = [f"{name:8}{text}" for name, text in self._format_summary().items()]
        return "\n".join([*lines, self.warning] if self.warning else lines)

    def _repr_html_(self) -> str:
        from netjoin.output.html.tables import render_plan_table

        return render_plan_table(self._format_summary(), self.warning)

    def _format_summary(self) -> dict[str, str]:
        layout = self.layout
        cells = f"cells of about {layout.right_cell_rows:,} rows" if layout.has_right_cells else "no cells"
        scratch = f"about {format_bytes(self.disk)} of scratch in {self.files:,} files" if self.disk else "no scratch"
        return {
            "join": f"{self.left_rows:,} x {self.right_rows:,} rows of {self.dimensions:,} dimensions, {self.mode}",
            "sample": str(self.measures or "none, so the worst is assumed"),
            "method": f"{self.method} ({self.tile}), codes of {layout.code_width} dimensions",
            "shards": f"about {self.shards:,} of at most {layout.shard_rows:,} rows ({self.partition}), {cells}",
            "tasks": f"about {self.tasks:,}",
            "memory": f"about {format_bytes(self.memory)} a process, {format_bytes(self.driver_memory)} for the driver",
            "disk": scratch,
            "moved": f"about {format_bytes(self.bytes_moved)}" if self.disk else "nothing",
            "output": f"about {self.output_rows:,} rows",
            "time": f"about {format_time(self.seconds)}",
        }


def _statistics_to_dict(statistics: SampleStatistics) -> dict[str, Any]:
    return {
        "rows": statistics.rows,
        "intrinsic_dimension": statistics.intrinsic_dimension,
        "contrast": statistics.contrast,
        "copies": statistics.copies,
        "skew": statistics.skew,
        "doubling_dimension": statistics.doubling_dimension,
    }
