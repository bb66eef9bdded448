"""Validating one side's input batches, and converting them to points."""

from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from netjoin.common.arrow_arrays import Array, to_arrow
from netjoin.errors import InputError
from netjoin.index_format.rows import StoredValues, find_usable_index
from netjoin.inputs import Batch, RowFilter
from netjoin.inputs.columns.normalization import normalize_key
from netjoin.inputs.columns.numeric import view_as_numpy
from netjoin.inputs.preparation import prepare_batch
from netjoin.request.options import Options
from netjoin.request.predicates import Key, encode_primitive_keys
from netjoin.request.request import Request
from netjoin_workers.spaces.base import Side, Vectors
from netjoin_workers.spaces.points import Points


class DecodedBatch(NamedTuple):
    points: Points  # the selected rows that have no null key
    selected_mask: Array  # the rows that are neither filtered out nor invalid
    dictionaries: dict[int, pa.Array]  # by key index: the values that the batch's codes stand for
    validation_errors: dict[int, str]  # by index in the batch


@dataclass(frozen=True)
class BatchReader:
    """Converts one side's batches to points."""

    side: Side
    options: Options
    keys: list[Key]
    row_filter: RowFilter | None
    carried_columns: list[str]
    encodes_all_keys: bool = False  # an index dictionary-encodes numeric keys too

    @classmethod
    def from_request(cls, request: Request, side: Side) -> Self:
        side_input = request.inputs[side == "right"]
        inputs = request.inputs if request.has_identical_sides else [side_input]
        carried_columns = [name for stored_input in inputs for name in stored_input.carried]
        if (dedup := request.options.dedup) and dedup.column:
            carried_columns.append(dedup.column)
        carried_columns = list(dict.fromkeys(carried_columns))
        has_index = find_usable_index(request) is not None
        return cls(side, request.options, request.keys, side_input.filter, carried_columns, has_index)

    @property
    def columns(self) -> list[str]:
        """The columns that a batch must hold, besides the joined values."""
        key_columns = [key.left if self.side == "left" else key.right for key in self.keys]
        filter_columns = self.row_filter.columns if self.row_filter else []
        return list(dict.fromkeys(self.carried_columns + key_columns + filter_columns))

    def decode_batch(self, batch: Batch) -> DecodedBatch:
        """Filter and validate `batch`. Under on_invalid="error", raise InputError for its first invalid row."""
        space, normalize, row_count = self.options.space, self.options.normalize, len(batch.carried)
        batch = prepare_batch(batch, space, self.side)
        selected_mask = np.ones(row_count, bool)
        if self.row_filter is not None:
            selected_mask &= self.row_filter.compute_mask(batch.carried, normalize)
        if isinstance(batch.values, StoredValues):  # an index's rows were validated when they were added
            vectors, vector_indices = batch.values.vectors, batch.values.vector_indices
            selected_mask &= vector_indices >= 0
            errors = self._find_errors(batch, None, selected_mask)
        else:
            vectors, vector_indices = space.prepare_rows(batch.values, self.side), None
            errors = self._find_errors(batch, vectors, selected_mask)
        selected_mask[list(errors)] = False

        key_columns = [normalize_key(key.read_column(batch.carried, self.side), normalize) for key in self.keys]
        joinable_mask = np.all([selected_mask, *(view_as_numpy(column.is_valid()) for column in key_columns)], axis=0)
        indices = slice(None) if joinable_mask.all() else np.flatnonzero(joinable_mask)
        row_ids = np.arange(batch.first_row, batch.first_row + row_count)[indices]
        keys = np.empty((len(row_ids), len(key_columns)), np.int64)
        dictionaries = {}
        for key_index, (key, column) in enumerate(zip(self.keys, key_columns, strict=True)):
            column = column.take(to_arrow(row_ids - batch.first_row))
            if key.is_dictionary_encoded or self.encodes_all_keys:
                encoded = column.dictionary_encode()
                column, dictionaries[key_index] = encoded.indices, encoded.dictionary
            keys[:, key_index] = encode_primitive_keys(column)
        vectors = vectors.take(indices if vector_indices is None else vector_indices[indices])
        return DecodedBatch(Points.create(vectors, keys, row_ids), selected_mask, dictionaries, errors)

    def _find_errors(self, batch: Batch, vectors: Vectors | None, selected_mask: Array) -> dict[int, str]:
        """Return the selected rows that the decoder or the metric rejects, in order."""
        on_invalid = self.options.on_invalid
        invalid_rows = () if vectors is None else self.options.space.find_invalid_rows(vectors, self.side)
        selected_errors = ((index, reason) for index, reason in invalid_rows if selected_mask[index])
        errors = dict(islice(selected_errors, None if on_invalid == "skip" else 1))
        errors |= {index: reason for index, reason in batch.rejected if selected_mask[index]}
        if errors and on_invalid == "error":
            index = min(errors)
            raise InputError(
                f"In the {self.side} input, row {batch.first_row + index}: {errors[index]}. "
                'Fix the invalid rows, or skip them with on_invalid="skip".'
            )
        return dict(sorted(errors.items()))
