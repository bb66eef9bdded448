"""pandas periods. Arrow stores them as ordinals, which have a meaning only together with their frequency."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from netjoin.errors import InputError


def get_frequency(arrow_type: pa.DataType) -> str | None:
    """Return the frequency of a period type, or None for any other type."""
    arrow_type = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
    return str(arrow_type.freq) if getattr(arrow_type, "extension_name", None) == "pandas.period" else None


def create_period_array(values: Sequence[Any], frequency: str) -> pa.Array:
    """Convert periods of this `frequency`, or their text. Raises TypeError or ValueError for other values."""
    import pandas as pd

    if not all(isinstance(value, str | pd.Period) for value in values):
        raise TypeError(f"the column holds pandas periods of frequency {frequency}")
    return pa.array(pd.array(values, pd.PeriodDtype(frequency)))


def register_pandas_types(schema: pa.Schema) -> bool:
    """Make Arrow recognise pandas' extension types, if `schema` has one that was read as its storage type."""
    if not any((field.metadata or {}).get(b"ARROW:extension:name", b"").startswith(b"pandas.") for field in schema):
        return False
    create_period_array([], "D")  # pandas registers its types on first use
    return True


def check_not_periods(schema: pa.Schema, on: Sequence[str], description: str) -> None:
    for field in schema:
        if field.name in on and (frequency := get_frequency(field.type)):
            raise InputError(
                f"Column {field.name!r} in {description} holds pandas periods of frequency {frequency}, which have no "
                "distance. Convert it to timestamps with `.dt.to_timestamp()`."
            )
