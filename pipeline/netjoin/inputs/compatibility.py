"""Check that the vectors and key columns of two sources can be compared."""

from collections.abc import Sequence

import pyarrow as pa

from netjoin.errors import InputError, OptionError, format_names
from netjoin.inputs.columns.keys import find_common_type, format_comparison_error
from netjoin.inputs.source import Source


def check_comparable(left: Source, right: Source) -> None:
    """Raise InputError if no distance is defined between the rows of `left` and those of `right`."""
    if all(source.implied_space and source.implied_space.name == "shapes" for source in (left, right)):
        raise InputError("Shapes cannot be joined with shapes, or with themselves: the other side must be points.")
    left_type, right_type = left.vectors.column_type, right.vectors.column_type
    is_mismatch = left_type != right_type if left.type_family == "time" else left.type_family != right.type_family
    if is_mismatch and all(source.row_count and source.dimensions for source in (left, right)):
        raise InputError(
            f"The left rows ({format_names(left.on) or 'the matrix'}) are {left_type}, but the right rows "
            f"({format_names(right.on) or 'the matrix'}) are {right_type}. Convert one side to the other's type."
        )


def find_key_types(
    left: Source, left_names: Sequence[str], right: Source, right_names: Sequence[str], option: str
) -> list[pa.DataType]:
    """Return the type in which to compare each pair of the columns that `option` names."""
    if len(left_names) != len(right_names):
        raise OptionError(
            f"`{option}` names {len(left_names)} left and {len(right_names)} right columns. Name as many of each."
        )
    common_types = []
    for names in zip(left_names, right_names, strict=True):
        arrow_types = left.get_column_type(names[0], option, "left"), right.get_column_type(names[1], option, "right")
        common_types.append(find_common_type(*arrow_types, format_comparison_error(option, names, arrow_types)))
    return common_types
