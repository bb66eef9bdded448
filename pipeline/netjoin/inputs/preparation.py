"""Convert a decoded batch to the representation that the job's space requires."""

import numpy as np

from netjoin.inputs.source import Batch
from netjoin_workers.core.ragged import Ragged
from netjoin_workers.spaces.base import Side, Space, get_nearest_floats
from netjoin_workers.spaces.split_floats import MAX_EXACT_INTEGER, SPLIT, split_large_integers


def prepare_batch(batch: Batch, space: Space, side: Side) -> Batch:
    if isinstance(batch.values, Ragged):
        return batch._replace(values=space.fill_empty_rows(batch.values, side, batch.first_row))
    return _preserve_integers(batch, space) if isinstance(batch.values, np.ndarray) else batch


def _preserve_integers(batch: Batch, space: Space) -> Batch:
    """Split the values that float64 would round, and reject the rows whose integer digits `space` would still lose."""
    values = split_large_integers(batch.values)
    if values.dtype != SPLIT:
        return batch
    if not values.imag.any():
        return batch._replace(values=get_nearest_floats(values))
    if space.supports_split:
        is_lossy, limit = np.abs(values.imag) > MAX_EXACT_INTEGER, "32 digits"
    else:
        is_lossy, limit = (values.imag != 0) & (np.abs(values.real) >= MAX_EXACT_INTEGER), "float64"
    errors = {
        row: f"the value at index {is_lossy[row].argmax()} does not fit in {limit}, the precision of {space.name}; "
        "subtract a common offset, or cast to float64 to accept rounding"
        for row in np.flatnonzero(is_lossy.any(axis=1)).tolist()
    }
    rejected = sorted((errors | dict(batch.rejected)).items())
    return batch._replace(values=values if space.supports_split else get_nearest_floats(values), rejected=rejected)
