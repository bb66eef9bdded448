"""Fill in the arguments of a join whose right input is an index."""

import os
from collections.abc import Mapping
from typing import Any

from netjoin.common.uris import make_absolute
from netjoin.errors import InputError, OptionError, OutputError
from netjoin.index.index import INDEX_ON_LEFT_MESSAGE, Index
from netjoin.index.precision import check_index_precision
from netjoin.index_format.catalog import Catalog
from netjoin.index_format.catalog_io import has_catalog, read_catalog
from netjoin.inputs.schema import parse_column_names
from netjoin.request.options import validate_normalize
from netjoin.shapes import Shape


def resolve_index(left: Any, right: Any, arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return a join's right input and arguments. If it is an index or the path of one, apply the index's settings."""
    if _is_index_path(left):
        raise InputError(INDEX_ON_LEFT_MESSAGE)
    if _is_index_path(right):
        right = Index.open(right)
    if not isinstance(right, Index):
        return right, dict(arguments)
    if isinstance(left, Shape):
        raise InputError("An index has its own metric, so the left side cannot be shapes. Pass the points themselves.")
    return right, _apply_index_settings(right, arguments)


def _apply_index_settings(index: Index, arguments: Mapping[str, Any]) -> dict[str, Any]:
    catalog = read_catalog(index.path)
    check_index_precision(catalog)
    space = index.resolve_space(catalog, arguments["metric"])
    by = catalog.by if arguments["by"] is None else parse_column_names("by", arguments["by"])
    has_other_left_names = len(by) == len(catalog.by) and not set(by) & set(catalog.by)
    right_by = parse_column_names("right_by", arguments["right_by"]) or (catalog.by if has_other_left_names else by)
    if not set(catalog.by) <= set(right_by):
        raise OptionError(f"This index matches only within {', '.join(catalog.by)}, so `by` must include that.")
    on = catalog.on if arguments["on"] is None and space.name != "shapes" else arguments["on"]
    normalize = _resolve_normalization(catalog, validate_normalize(arguments["normalize"]))
    return {**arguments, "metric": space, "normalize": normalize, "on": on, "by": by, "right_by": right_by}


def _resolve_normalization(catalog: Catalog, requested: str) -> str:
    """Return the index's `normalize`, which overrides the default value but no other."""
    stored = catalog.vectors.normalize
    if requested not in ("nfc", stored):
        raise OptionError(
            f"`normalize` is {requested!r}, but this index was built with {stored!r}. "
            "Leave it out, or build the index again with that value."
        )
    return stored


def _is_index_path(location: Any) -> bool:
    try:
        return isinstance(location, str | os.PathLike) and has_catalog(make_absolute(location, "right"))
    except OSError, ValueError, OutputError:  # opening it as an ordinary input reports the error
        return False
