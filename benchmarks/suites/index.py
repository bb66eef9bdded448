"""Adding to and removing from a stored index against a rebuild, and its joins against joins without an index."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq

import netjoin
from benchmarks.datasets.catalog import DataDirectory
from benchmarks.datasets.parquet import ROW_GROUP_ROWS
from benchmarks.datasets.public import VECTOR_METRICS
from benchmarks.harness.case import Case, Row
from benchmarks.harness.comparison import Baseline, compare_in_process


def generate_cases(options: Namespace) -> Iterator[Case]:
    for name in ("sift", "minilm"):
        yield Case(name, compare_index_operations, name, options.data)


def compare_operation(operation: str, run: Callable, baselines: dict[str, Baseline], target: float) -> Row:
    row, _ = compare_in_process(run, baselines, target)
    return replace(row, cells={"operation": operation} | row.cells)


def compare_index_operations(name: str, data: DataDirectory) -> Iterator[Row]:
    """The operations run in sequence on one index, so they form one case."""
    table, metric = data.read_table(name).select(["vector"]), VECTOR_METRICS[name]
    one_percent = len(table) // 100
    with TemporaryDirectory() as scratch:
        base_path, added_path = Path(scratch, "base"), Path(scratch, "added")
        pq.write_table(table[2 * one_percent :], base_path, row_group_size=ROW_GROUP_ROWS)
        pq.write_table(table[:one_percent], added_path, row_group_size=ROW_GROUP_ROWS)
        build_index = partial(netjoin.Index.build, base_path, metric=metric, overwrite=True)
        index = build_index(Path(scratch, "index"))
        rebuild = {"rebuild": Baseline(partial(build_index, Path(scratch, "rebuilt")))}
        removed_rows = np.random.default_rng(0).choice(len(index), one_percent, replace=False)
        yield compare_operation("add 1%", partial(index.add, added_path), rebuild, target=20)
        yield compare_operation("remove 1%", partial(index.remove, removed_rows), rebuild, target=20)
        for query_count in (100, one_percent):
            join = partial(netjoin.join, table[one_percent : one_percent + query_count], k=10, metric=metric)
            join(index.path)  # warm-up
            join_index = partial(join, netjoin.Index.open(index.path))
            baselines = {"no index": Baseline(partial(join, [base_path, added_path]))}
            for ordinal in ("first", "second", "third"):
                yield compare_operation(f"{query_count:,} queries, {ordinal} join", join_index, baselines, target=1)
