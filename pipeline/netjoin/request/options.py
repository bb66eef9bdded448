"""Validate the options that determine a join's result, before any work starts."""

import math
import numbers
import string
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from dask.utils import parse_bytes, parse_timedelta

from netjoin.errors import OptionError, create_option_error
from netjoin.inputs.columns.normalization import Normalization
from netjoin.request.plugin_lookup import resolve_method, resolve_space
from netjoin_workers.methods.base import Method
from netjoin_workers.partitioners import PARTITIONERS
from netjoin_workers.spaces.base import Space

JoinType = Literal["inner", "left", "semi", "anti", "mutual"]
OnInvalid = Literal["error", "skip"]
PartitionerName = Literal["auto", "rnet", "lsh", "dolphinn"]
Grouping = Literal["greedy", "connected"]
KeepOrder = Literal["max", "min", "longest", "shortest"]

MAX_INT32 = 2**31 - 1
_MAX_INT64 = 2**63 - 1
_MAX_SEED = 2**128 - 1  # the entropy of NumPy's SeedSequence
_NANOSECOND_DIGITS = 9


class Deduplication(NamedTuple):
    """The options that only `dedup` has."""

    keep: str  # "first", or a KeepOrder
    column: str | None  # that a KeepOrder applies to
    groups: str


@dataclass(frozen=True)
class Options:
    """The validated options of a join. `netjoin.join` documents them."""

    space: Space
    k: int | None  # None: every match within the radius
    radius: float | None
    eps: float
    recall: float | None
    how: str
    on_invalid: str
    normalize: str
    is_self_join: bool
    dedup: Deduplication | None
    method: Method | None  # None: the planner chooses
    partition: str
    shard_rows: int | None
    seed: int

    def to_spec(self) -> dict[str, Any]:
        """Return the options under the keys that stored reports have."""
        return {
            "metric": self.space.spec,
            "method": self.method.spec if self.method else "auto",
            "k": self.k,
            "radius": self.radius,
            "eps": self.eps,
            "recall": self.recall,
            "how": self.how,
            "on_invalid": self.on_invalid,
            "normalize": self.normalize,
            "self_join": self.is_self_join,
            "dedup": [self.dedup.keep, self.dedup.column, self.dedup.groups] if self.dedup else None,
            "partition": self.partition,
            "shard_rows": self.shard_rows,
            "seed": self.seed,
        }

    @property
    def mode(self) -> str:
        """The accuracy guarantee: "exact", "eps" or "recall"."""
        if self.recall is not None:
            return "recall"
        return "eps" if self.eps else "exact"

    @property
    def max_distance(self) -> float:
        return math.inf if self.radius is None else self.radius


def validate_integer(name: str, value: Any, min_value: int, max_value: int = _MAX_INT64) -> int:
    if isinstance(value, numbers.Integral) and abs(int(value)) > max_value:  # it may have too many digits to print
        raise OptionError(f"`{name}` is out of range. Pass an integer from {min_value} to {max_value:,}.")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < min_value:
        raise create_option_error(name, value, f"Pass an integer of at least {min_value}.")
    return int(value)


def validate_flag(name: str, value: Any) -> bool:
    if isinstance(value, str):  # "no" would count as true
        raise create_option_error(name, value, "Pass True or False.")
    return bool(value)


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise create_option_error(name, value, f"Choose one of: {', '.join(choices)}.")
    return value


def _validate_float(name: str, value: Any) -> float:
    if isinstance(value, numbers.Rational) and abs(int(value.numerator) // int(value.denominator)) > sys.float_info.max:
        raise OptionError(f"`{name}` is outside the range of float64. Pass a number of a smaller magnitude.")
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise create_option_error(name, value, "Pass a finite number.")
    return float(value)


def validate_seed(seed: Any) -> int:
    return validate_integer("seed", seed, 0, _MAX_SEED)


def validate_normalize(normalize: Any) -> str:
    return validate_choice("normalize", normalize, get_args(Normalization))


def parse_memory_limit(limit: str | float | None) -> int | None:
    """Return `memory_limit` in bytes."""
    if limit is None:
        return None
    try:
        limit_bytes: int = parse_bytes(limit)
    except ValueError, TypeError, AttributeError, OverflowError:
        limit_bytes = 0
    if limit_bytes <= 0:
        raise create_option_error("memory_limit", limit, "Pass a size such as '2GB' or '512MiB'.")
    if limit_bytes > _MAX_INT64:
        raise OptionError("`memory_limit` exceeds 2^63 bytes. Pass a size such as '2GB' or '512MiB'.")
    return limit_bytes


def _convert_to_seconds(radius: Any) -> Any:
    try:
        if isinstance(radius, timedelta):
            return radius.total_seconds()
        if isinstance(radius, np.timedelta64):
            radius = radius / np.timedelta64(1, "s")
        return round(parse_timedelta(radius), _NANOSECOND_DIGITS)
    except KeyError, ValueError, IndexError, TypeError, OverflowError:
        raise create_option_error(
            "radius", radius, "Pass seconds, or a duration such as '90s', '5m' or '2h'."
        ) from None


def _parse_distance(text: str, units: Mapping[str, float]) -> float:
    """Parse a number with an optional unit, such as "5km". The command line passes every radius as text."""
    amount = text.rstrip(string.ascii_letters)
    unit = text[len(amount) :].lower()
    with suppress(ArithmeticError, ValueError, KeyError):
        return float(Decimal(amount) * Decimal(str(units[unit] if unit else 1)))
    remedy = f"Pass a number, alone or with one of: {', '.join(units)}." if units else "Pass a finite number."
    raise create_option_error("radius", text, remedy)


def _parse_radius(radius: Any, space: Space) -> float | None:
    if radius is None:
        return None
    if space.accepts_duration_radius and isinstance(radius, str | timedelta | np.timedelta64):
        radius = _convert_to_seconds(radius)
    elif isinstance(radius, str):
        radius = _parse_distance(radius.strip(), space.units)
    distance = _validate_float("radius", radius)
    if distance < 0 and not space.is_signed:
        raise create_option_error("radius", distance, "Pass a distance of 0 or more.")
    return distance


def check_radius(options: Options, dimensions: int) -> None:
    """Reject a radius above the metric's maximum distance, which is usually a percentage or in another unit.

    A join may use one to mean "unlimited", unless the distance is 1 - a similarity. `dedup` would keep only one row.
    """
    space = options.space
    max_distance = space.get_max_distance(dimensions)
    if options.radius is None or options.radius <= max_distance or not (options.dedup or space.is_normalized):
        return
    raise OptionError(
        f"`radius` is {options.radius:g}, but the {space.name} distance of these rows cannot exceed {max_distance:g}, "
        "so every pair would match. Pass a smaller distance"
        + (": it is 1 - similarity, so 0.2 for a similarity of 80%." if space.is_normalized else ".")
    )


def _parse_guarantee(eps: Any, recall: Any, space: Space) -> tuple[float, float | None]:
    """Return the validated `(eps, recall)`."""
    eps = _validate_float("eps", 0.0 if eps is None else eps)
    if eps < 0:
        raise create_option_error("eps", eps, "Pass 0 for an exact join, or a positive relative error such as 0.1.")
    if recall is not None:
        recall = _validate_float("recall", recall)
        if not 0 < recall <= 1:
            raise create_option_error("recall", recall, "Pass a fraction above 0 and at most 1, such as 0.95.")
        if eps:
            raise OptionError(
                "`eps` and `recall` are different guarantees. Pass one of them, or neither for an exact join."
            )
    if eps and space.is_signed:
        raise OptionError(f"`eps` has no meaning under {space.name}, whose distances can be negative. Use `recall`.")
    return eps, recall


def parse_deduplication(keep: Any, groups: Any, options: Mapping[str, Any]) -> Deduplication:
    """Validate the arguments of `dedup`. `options` has the other ones that were passed and are not None."""
    if "radius" not in options:
        raise OptionError(
            "`dedup` needs a `radius`: the distance within which rows are duplicates (under cosine, 1 - similarity). "
            "`eps` is not that distance, but the relative error allowed in the search."
        )
    for name in ("right", "right_on", "right_by", "k", "where", "how"):
        if name in options:
            raise OptionError(
                f"`{name}` has no meaning in `dedup`, which compares all rows of one table. Leave it out."
            )
    groups = validate_choice("groups", groups, get_args(Grouping))
    match keep:
        case "first":
            return Deduplication("first", None, groups)
        case [str(order), str(column)] if order in get_args(KeepOrder):
            return Deduplication(order, column, groups)
    raise create_option_error(
        "keep", keep, 'Pass "first", or max, min, longest or shortest of a column: keep=("max", "day").'
    )


def parse_options(
    arguments: Mapping[str, Any],
    is_self_join: bool,
    implied_space: Space | None,
    row_type: str,
    dedup: Deduplication | None,
) -> Options:
    """Validate the `arguments` of a join. `implied_space` and `row_type` are those of its sources."""
    space = resolve_space(arguments["metric"], implied_space, row_type)
    if dedup and space.is_signed:
        raise OptionError("`dedup` needs a metric that puts copies at 0. Use cosine or euclidean.")
    radius = _parse_radius(arguments["radius"], space)
    eps, recall = _parse_guarantee(arguments["eps"], arguments["recall"], space)
    how = validate_choice("how", arguments["how"], get_args(JoinType))
    k = None if arguments["k"] is None else validate_integer("k", arguments["k"], 1, MAX_INT32)
    if how in ("semi", "anti") or (k is None and radius is None):  # one match decides a semi or anti join
        k = 1
    shard_rows = arguments["shard_rows"]
    return Options(
        space=space,
        k=k,
        radius=radius,
        eps=eps,
        recall=recall,
        how=how,
        on_invalid=validate_choice("on_invalid", arguments["on_invalid"], get_args(OnInvalid)),
        normalize=validate_normalize(arguments["normalize"]),
        is_self_join=is_self_join,
        dedup=dedup,
        method=resolve_method(arguments["method"], space),
        partition=validate_choice("partition", arguments["partition"], ["auto", *PARTITIONERS]),
        shard_rows=None if shard_rows is None else validate_integer("shard_rows", shard_rows, 1),
        seed=validate_seed(arguments["seed"]),
    )
