"""The keyword arguments of `join` with their defaults, and hints for names that it does not have."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from netjoin.errors import OptionError

JOIN_DEFAULTS: Mapping[str, Any] = {
    "on": None,
    "right_on": None,
    "metric": None,
    "normalize": "nfc",
    "k": None,
    "radius": None,
    "eps": 0.0,
    "recall": None,
    "by": None,
    "right_by": None,
    "where": None,
    "filters": None,
    "how": "inner",
    "columns": None,
    "on_invalid": "error",
    "out": None,
    "overwrite": False,
    "method": "auto",
    "partition": "auto",
    "cluster": None,
    "memory_limit": None,
    "work_dir": None,
    "shard_rows": None,
    "seed": 0,
    "progress": None,
}
"""The signature of `join` repeats these, for `help` and editors. A test checks that the two agree."""

OPTION_HINTS = {
    "n_neighbors": "netjoin calls it `k`.",
    "n_neighbours": "netjoin calls it `k`.",
    "top_k": "netjoin calls it `k`.",
    "left_on": "netjoin calls it `on`; `right_on` is for a right side that names it differently.",
    "threshold": "netjoin calls it `radius`: a distance, so under cosine 1 - similarity.",
    "max_distance": "netjoin calls it `radius`.",
    "p": "Pass it with the metric, as in 'minkowski(p=3)'.",
    "n_jobs": "A join uses all the cores available to the process; pass `cluster` to use others.",
    "encoding": "Pass that side as netjoin.Csv(path, encoding='cp1252'). For bits, use metric='hamming(encoding=hex)'.",
    "keep": "It is an option of `dedup`, and of a plan with `dedup` set.",
    "groups": "It is an option of `dedup`, and of a plan with `dedup` set. To match within groups, use `by`.",
    "left_by": "netjoin calls it `by`; `right_by` is for a right side that names it differently.",
}
"""What to use in place of the options of other libraries, and of other netjoin functions."""


def reject_unknown_options(names: Iterable[str]) -> None:
    """Raise OptionError, with a hint, for the first of `names` that is not an option of `join`."""
    for name in names:
        if name not in JOIN_DEFAULTS:
            similar_names = get_close_matches(name, JOIN_DEFAULTS, 1)
            fallback_hint = f"Did you mean `{similar_names[0]}`?" if similar_names else "See help(netjoin.join)."
            raise OptionError(f"There is no option `{name}`. {OPTION_HINTS.get(name, fallback_hint)}")


def apply_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a value for every keyword argument of `join`. Other modules call this mapping `arguments`."""
    reject_unknown_options(options)
    return {**JOIN_DEFAULTS, **options}
