"""The `columns` option: the columns of each side that are carried into the output."""

from collections.abc import Mapping, Sequence

from netjoin.errors import InputError, OptionError
from netjoin.inputs.schema import parse_column_names
from netjoin.inputs.source import Source, format_columns

type Columns = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None


def select_carried_columns(columns: Columns, left: Source, right: Source) -> tuple[list[str], list[str]]:
    """Return the names of the left and of the right columns to carry. In a self-join, `right` is `left`."""
    if isinstance(columns, Mapping):
        if unknown_keys := [key for key in columns if key not in ("left", "right")]:
            raise OptionError(f"`columns` has the key {unknown_keys[0]!r}. Its keys can only be 'left' and 'right'.")
        left_names = _expand_names(columns.get("left"), left)
        right_names = _expand_names(columns.get("right"), right)
    else:
        left_names = _expand_names(columns, left)
        for name in left_names:
            if not _has_column(left, name) and not _has_column(right, name):
                raise InputError(
                    f"Neither input has a column {name!r}. `columns` can name: {format_columns(left, right)}."
                )
        left_names = [name for name in left_names if _has_column(left, name)]
        right_names = [name for name in _expand_names(columns, right) if _has_column(right, name)]
    return _validate_names(left_names, left, "left"), _validate_names(right_names, right, "right")


def _has_column(source: Source, name: str) -> bool:
    return source.resolve_name(name) in source.column_names


def _expand_names(columns: str | Sequence[str] | None, source: Source) -> list[str]:
    return (
        source.column_names if isinstance(columns, str) and columns == "all" else parse_column_names("columns", columns)
    )


def _validate_names(requested_names: list[str], source: Source, side: str) -> list[str]:
    """Return the identifier columns and `requested_names`: each column once, in the requested spelling."""
    names = {source.resolve_name(name): name for name in source.always_carried + requested_names}
    for resolved_name, name in names.items():
        remedy = "" if name in source.always_carried else ". It can also be left out of `columns`"
        if resolved_name in source.uncarriable:
            reason = source.uncarriable[resolved_name]
            raise InputError(f"Column {name!r} of the {side} input cannot be carried: {reason}{remedy}.")
        source.get_column_type(name, "columns", side)  # raises if there is no such column
        if name == "row":
            raise OptionError(
                f"Column 'row' of the {side} input would collide with the output's own {side}_row. Rename it{remedy}."
            )
    return list(names.values())
