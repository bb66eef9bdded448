"""The public functions. Each validates its arguments into a `Request`, and passes that to the driver."""

import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

import numpy as np

from netjoin.common.uris import Location
from netjoin.driver.dry_run import plan_dry_run
from netjoin.driver.lifecycle import RunSettings, run_job
from netjoin.driver.reaudit import audit_result
from netjoin.driver.reaudit.restore_request import restore_request
from netjoin.index import resolve_index
from netjoin.inputs.columns.normalization import Normalization
from netjoin.output.result import Result
from netjoin.planning.plan import Plan
from netjoin.request.defaults import JOIN_DEFAULTS, OPTION_HINTS, apply_defaults, reject_unknown_options
from netjoin.request.options import (
    MAX_INT32,
    Deduplication,
    Grouping,
    JoinType,
    KeepOrder,
    OnInvalid,
    PartitionerName,
    parse_deduplication,
    parse_memory_limit,
    validate_flag,
    validate_integer,
    validate_seed,
)
from netjoin.request.request import ColumnNames, open_request

_AUDIT_RNG_STREAM = 5  # makes the audit's sample independent of the join's other uses of the same seed


def join(
    left: Any,
    right: Any = None,
    *,
    on: ColumnNames = None,
    right_on: ColumnNames = None,
    metric: Any = None,
    normalize: Normalization = "nfc",
    k: int | None = None,
    radius: float | str | timedelta | None = None,
    eps: float = 0.0,
    recall: float | None = None,
    by: ColumnNames = None,
    right_by: ColumnNames = None,
    where: ColumnNames = None,
    filters: Mapping[str, Any] | None = None,
    how: JoinType = "inner",
    columns: ColumnNames | Mapping[str, Sequence[str]] = None,
    on_invalid: OnInvalid = "error",
    out: Location | None = None,
    overwrite: bool = False,
    method: Any = "auto",
    partition: PartitionerName = "auto",
    cluster: Any = None,
    memory_limit: str | int | None = None,
    work_dir: Location | None = None,
    shard_rows: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
    **unknown: Any,
) -> Result:
    """For each row of `left`, find the `k` nearest rows of `right`.

    Args:
        left: A Parquet path, directory, glob, URI or list of them; an Arrow table; a pandas, Polars or Dask frame;
            a CSV, TSV or .npy file; a 2-D NumPy or SciPy sparse array; a list of strings; or shapes such as `Lines`.
        right: The same, or an `Index`. None makes a self-join, in which no row matches itself.
        on: The column that distances are computed on, or several numeric ones. None: the only vector column.
        right_on: The same for the right side, where it differs.
        metric: "euclidean" (the default), "cosine" (1 - cos), "dot" (minus the inner product), "haversine",
            "angular", "levenshtein" or another name or object from `netjoin.metrics`; or a function of two rows.
        normalize: For text. "nfc" equates composed and decomposed characters, "none" compares code points as stored,
            and "fold" also ignores compatibility forms, case, accents and runs of white space. An index has its own.
        k: The number of matches for each row. None: 1 without a radius, and every match with one.
        radius: The maximum distance of a match, inclusive.
        eps: Above 0, every distance is proved to be within 1 + eps of the true one at its rank.
        recall: The fraction of the true neighbours to find, such as 0.95: the fastest mode. Excludes `eps`.
        by: Match only rows that are equal in these columns. A null matches nothing.
        right_by: The same for the right side, where it differs.
        where: "label != label": a left column, one of != < <= > >=, and a right column; or a list of such.
        filters: {"left": [("split", "==", "test")], "right": [...]}, in pyarrow's syntax. Rows keep their numbers.
        how: "inner", "left", "semi", "anti", or "mutual": each is among the other's k nearest.
        columns: The columns to carry into the output: a list, {"left": [...], "right": [...]} or "all".
        on_invalid: "skip" sends rows that cannot be joined to `result.rejects`.
        out: A directory for the result. None: the result lasts only as long as this process.
        overwrite: Recompute. Otherwise a finished result of the same job in `out` is returned, and any other
            result there is an error.
        method: The local join: "auto", or a name or object from `netjoin.methods`.
        partition: "auto", "rnet", "lsh" or "dolphinn".
        cluster: A Client, an address or a cluster.yaml. None: the active Client, else this machine's cores.
        memory_limit: Such as "2GB". None: from the workers, or from this machine.
        work_dir: The directory for scratch files. None: beside `out`, else a temporary directory.
        shard_rows: The maximum number of rows in one shard.
        seed: The seed of every random choice.
        progress: None shows progress bars on a terminal or in a notebook.
    """
    reject_unknown_options(unknown)
    arguments = {name: value for name, value in locals().items() if name in JOIN_DEFAULTS}
    return _run_join(left, right, arguments)


def _run_join(left: Any, right: Any, arguments: dict[str, Any], deduplication: Deduplication | None = None) -> Result:
    start_time = time.perf_counter()
    overwrite = validate_flag("overwrite", arguments["overwrite"])
    arguments["memory_limit"] = parse_memory_limit(arguments["memory_limit"])
    settings = RunSettings(
        out=arguments["out"],
        overwrite=overwrite,
        cluster=arguments["cluster"],
        memory_limit=arguments["memory_limit"],
        work_dir=arguments["work_dir"],
        progress=arguments["progress"],
    )
    right, arguments = resolve_index(left, right, arguments)
    return run_job(open_request(left, right, arguments, deduplication), settings, start_time)


def dedup(
    data: Any,
    radius: Any = None,
    *,
    keep: Literal["first"] | tuple[KeepOrder, str] = "first",
    groups: Grouping = "greedy",
    normalize: Normalization = "nfc",
    **options: Any,
) -> Result:
    """Mark the near duplicates in `data`. The result has a row for each of its rows: row, group, keep and distance.

    Args:
        data: As `join`'s `left`.
        radius: The distance within which rows are duplicates; under cosine, 1 - similarity.
        keep: The order in which rows are preferred: "first"; by value, ("max", column) or ("min", column); or by
            the length of a text, ("longest", column) or ("shortest", column).
        groups: "greedy" drops a row exactly when a kept row is within the radius. "connected" keeps one row of each
            connected component, however long its chains.
        normalize: As for `join`.
        **options: As for `join`.
    """
    arguments, deduplication = _parse_dedup_arguments(
        options | {"radius": radius, "normalize": normalize}, keep, groups
    )
    return _run_join(data, None, arguments, deduplication)


def _parse_dedup_arguments(options: Mapping[str, Any], keep: Any, groups: Any) -> tuple[dict[str, Any], Deduplication]:
    passed_options = {name: value for name, value in options.items() if value is not None}
    # First, since a name such as `threshold` explains a missing radius.
    reject_unknown_options(name for name in passed_options if name in OPTION_HINTS)
    deduplication = parse_deduplication(keep, groups, passed_options)
    return apply_defaults(passed_options), deduplication


def plan(
    left: Any,
    right: Any = None,
    *,
    workers: int | None = None,
    dedup: bool = False,
    normalize: Normalization = "nfc",
    **options: Any,
) -> Plan:
    """Return the plan of `join` for the same arguments, or with `dedup` set, of `dedup`. Only a sample is read.

    A side can also be given as a size, (rows, dimensions). With `workers`, the plan is for a cluster of that many
    workers, each with one thread and `memory_limit`, and none is contacted.
    """
    workers = None if workers is None else validate_integer("workers", workers, 1, MAX_INT32)
    options["normalize"] = normalize
    if dedup:
        keep = options.pop("keep", "first")
        groups = options.pop("groups", "greedy")
        arguments, deduplication = _parse_dedup_arguments(options | {"right": right}, keep, groups)
        return plan_dry_run(left, None, arguments, deduplication, workers)
    right, arguments = resolve_index(left, right, apply_defaults(options))
    return plan_dry_run(left, right, arguments, None, workers)


def open(out: Location) -> Result:
    """Open the finished result in the directory `out`."""
    return Result.open(out)


def audit(
    result: Result | Location,
    sample: int = 1000,
    *,
    left: Any = None,
    right: Any = None,
    metric: Any = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Compare the matches of `sample` random rows with an independent brute-force search.

    Returns rows, recall, worst_ratio (reported / true distance), passed and text. `left` and `right` are needed only
    where the inputs have moved, or were in the memory of another process; `metric` only for a function or a cost
    matrix that another process passed.
    """
    sample_size = validate_integer("sample", sample, 1)
    rng = np.random.default_rng([validate_seed(seed), _AUDIT_RNG_STREAM])
    if not isinstance(result, Result):
        result = Result.open(result)
    return audit_result(result, restore_request(result, left, right, metric), sample_size, rng)
