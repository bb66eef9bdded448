"""Where the output parts go, and how large they may be."""

from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from netjoin.output import get_part_path, write_part
from netjoin.storage import Store
from netjoin_workers.spaces.base import Space

type Part = pa.Table | str
"""An output part in memory, or its path."""


class PartLimits(NamedTuple):
    max_pairs: int
    max_bytes: int  # of a part's carried columns
    broadcast_bytes: int  # every worker loads right columns of up to this size whole


@dataclass(frozen=True)
class PartWriter:
    """Writes the parts of one result."""

    store: Store
    schema: pa.Schema
    space: Space
    directory: str | None  # None: the parts are returned to the driver

    def write_columns(self, part_index: int, columns: list[pa.Array]) -> pa.Table | int:
        """Return the part, or its index once it is written. A path may hold credentials, so no task returns one."""
        table = pa.Table.from_arrays(columns, schema=self.schema)
        if self.directory is None:
            return table
        write_part(self.directory, part_index, table)
        return part_index

    def resolve_parts(self, outputs: list[pa.Table | int]) -> list[Part]:
        """Replace the indices that `write_columns` returned by paths."""
        return [get_part_path(self.directory, int(output)) if self.directory else output for output in outputs]
