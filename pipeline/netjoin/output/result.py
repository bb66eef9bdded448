"""A finished join, and its conversions to tables, data frames and matrices."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from netjoin.common.uris import Location, join_path, make_absolute, redact
from netjoin.errors import OptionError, OutputError
from netjoin.inputs.columns.periods import register_pandas_types
from netjoin.inputs.schema import parse_column_names
from netjoin.output.format_v1 import REJECTS_SCHEMA, ReportView
from netjoin.output.manifest import check_generation, read_manifest
from netjoin.output.matrices import MatrixBuilder, Neighbours
from netjoin.output.parts import Part, PartFile, read_in_batches, read_part
from netjoin.output.rejects import merge_rejects, read_rejects
from netjoin.output.schema import PAIR_NAMES
from netjoin.output.summary import format_summary
from netjoin_workers.core.terminal import escape_control_characters

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd
    from scipy.sparse import csr_matrix

    from netjoin.inputs import Source


class Result:
    """The pairs that a join found, sorted by `left_row` and then `rank`, with its report."""

    def __init__(
        self,
        schema: pa.Schema,
        parts: Sequence[Part],
        report: dict[str, Any],
        path: str | None,
        rejects: Callable[[], Iterable[pa.RecordBatch]],
    ) -> None:
        self.schema = schema
        self.report = report
        self.path = path
        """The directory that holds the result, without credentials; None if it is in memory."""
        self.sources: tuple[Source, Source] | None = None
        """The inputs, if this process computed the result. An audit reads them again."""
        self.space: Any = None
        """The metric, if this process computed the result. The report cannot store one that is a function."""
        self.parts = parts
        self._read_rejects = rejects

    @classmethod
    def open(cls, path: Location, keep_alive: object = None) -> Self:
        """Open a finished result. `keep_alive` is held for as long as the files may be read."""
        directory = make_absolute(path, "out")
        manifest = read_manifest(directory)
        if manifest is None:
            raise OutputError(
                f"There is no finished result in {redact(directory)}. Pass the `out` of a completed join."
            )
        if register_pandas_types(manifest.schema):  # or carried periods would be read as their ordinals
            manifest = read_manifest(directory) or manifest
        manifest.check_parts()
        check_not_replaced = partial(check_generation, directory, manifest.checksum)
        parts = [
            PartFile(
                join_path(directory, part.file_name), part.row_count, part.footer_digest, keep_alive, check_not_replaced
            )
            for part in manifest.parts
        ]
        rejects = partial(read_rejects, directory, manifest.rejects_id)
        return cls(manifest.schema, parts, manifest.report, redact(directory), rejects)

    @classmethod
    def from_tables(
        cls, schema: pa.Schema, tables: Sequence[pa.Table], report: dict[str, Any], rejects: Iterable[pa.Table] = ()
    ) -> Self:
        """Create an in-memory result."""
        parts = [pa.Table.from_arrays(table.columns, schema=schema) for table in tables]
        parts = parts or [pa.Table.from_batches([], schema)]
        batches = [batch for table in merge_rejects(rejects) for batch in table.to_batches()]
        return cls(schema, parts, report, None, partial(iter, batches))

    @property
    def rejects(self) -> pa.Table:
        """The input rows that were skipped: side, row and reason."""
        return pa.Table.from_batches(self.iter_rejects(), REJECTS_SCHEMA)

    def iter_rejects(self) -> Iterator[pa.RecordBatch]:
        """Yield `rejects` in batches, for more rows than fit in memory."""
        return iter(self._read_rejects())

    def to_arrow(self) -> pa.Table:
        """Return all rows as one table."""
        return pa.concat_tables([read_part(part) for part in self.parts])

    def to_batches(self, columns: Sequence[str] | None = None, step: int = 1) -> Iterator[pa.RecordBatch]:
        """Yield the rows in order, in batches, for a result larger than memory. With `step`, read every nth part."""
        names = self.schema.names if columns is None else parse_column_names("columns", columns)
        if missing_names := [name for name in names if name not in self.schema.names]:
            raise OptionError(f"The result has no column {missing_names[0]!r}. It has: {', '.join(self.schema.names)}.")
        for part in self.parts[::step]:
            yield from read_in_batches(part, names)

    def to_pandas(self) -> pd.DataFrame:
        """Return all rows. Carried integers have pandas' nullable types, so a null does not round them."""
        return self.to_arrow().to_pandas()

    def to_dask(self) -> dd.DataFrame:
        """Return a lazy data frame, with a partition for each part."""
        import dask
        import dask.dataframe as dd
        from dask.dataframe.utils import clear_known_categories

        meta = clear_known_categories(pa.Table.from_batches([], self.schema).to_pandas())
        # Dask would otherwise turn every column of objects, lists included, into text.
        with dask.config.set({"dataframe.convert-string": False}):
            frame: dd.DataFrame = dd.from_map(_read_frame, self.parts, meta=meta, label="netjoin-result")
        return frame

    def to_arrays(self, include_self: bool = False) -> Neighbours:
        """Return right rows and distances as n x k matrices. Without `k`, the width is the largest match count.

        `include_self` adds a first column with each row itself, as UMAP expects.
        """
        return self._create_matrix_builder(include_self).to_arrays()

    def to_sparse(self, include_self: bool = False) -> csr_matrix:
        """Return a left x right matrix of distances, each row nearest first. A distance of 0 is stored."""
        return self._create_matrix_builder(include_self).to_sparse()

    def to_html(self) -> str:
        """Return the report as a self-contained page. This reads all distances, in batches."""
        from netjoin.output.html.page import render_page

        return render_page(self)

    def summary(self) -> str:
        """Return one line with the row counts, the guarantee, the audit result and the running time."""
        return format_summary(ReportView(self.report), len(self))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sources": None, "space": None}  # the inputs stay with the process that joined them

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __repr__(self) -> str:
        return escape_control_characters(
            f"<netjoin.Result in {self.path or 'memory'}: {self.summary()} Columns: {', '.join(self.schema.names)}>"
        )

    def _repr_html_(self) -> str:
        from netjoin.output.html.tables import render_result_table

        return render_result_table(self)

    def _create_matrix_builder(self, include_self: bool) -> MatrixBuilder:
        if not set(PAIR_NAMES) <= set(self.schema.names):
            raise OptionError(
                f"This result holds rows ({', '.join(self.schema.names)}), not pairs, so it has no matrix of "
                "neighbours. Use `to_arrow` or `to_pandas`."
            )
        if include_self and not ReportView(self.report).is_self_join:
            raise OptionError("`include_self` applies only to a self-join. Omit it.")
        return MatrixBuilder(self.parts, ReportView(self.report), include_self)


def _read_frame(part: Part, columns: list[str] | None = None) -> Any:
    """Return a data frame. Dask evaluates the annotations, so they cannot name pandas, which is imported lazily."""
    return read_part(part, columns).to_pandas()
