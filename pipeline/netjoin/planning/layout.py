"""The sizes of shards, cells, shard groups and result partitions."""

from dataclasses import dataclass
from typing import Any

NO_CELLS = 0
"""The cell size of a side that is stored in input order, not clustered. Indexes and reports store this value."""


@dataclass(frozen=True)
class Layout:
    """The sizes that the stages follow."""

    leaf_count: int  # of the partition tree
    code_width: int  # dimensions of the quantised codes
    shard_rows: int
    left_cell_rows: int  # or NO_CELLS
    right_cell_rows: int  # or NO_CELLS
    leaves_per_block: int  # above 1 where a leaf has too few queries to fill a shard
    shard_group_rows: int  # rows of one shard group
    codes_only: bool  # whether loaded shards release their float coordinates
    partition_rows: int  # left rows of one result partition
    max_pairs: int  # that one task holds at once
    matches_per_row: float  # an estimate if there is a radius

    @property
    def has_left_cells(self) -> bool:
        return self.left_cell_rows != NO_CELLS

    @property
    def has_right_cells(self) -> bool:
        return self.right_cell_rows != NO_CELLS

    def to_dict(self) -> dict[str, Any]:
        """Return `report["plan"]["layout"]`. Stored reports hold these keys, so they must not change."""
        return {
            "leaves": self.leaf_count,
            "code_width": self.code_width,
            "shard_rows": self.shard_rows,
            "left_cell_rows": self.left_cell_rows,
            "right_cell_rows": self.right_cell_rows,
            "leaves_per_block": self.leaves_per_block,
            "district_rows": self.shard_group_rows,
            "lean": self.codes_only,
            "part_rows": self.partition_rows,
            "most_pairs": self.max_pairs,
            "matches": self.matches_per_row,
        }
