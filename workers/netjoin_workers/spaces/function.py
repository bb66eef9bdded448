"""A user-defined distance: a function of two float64 vectors, or of two strings."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self, override

import numba
import numpy as np
from numba import carray  # type: ignore[attr-defined]
from numba.extending import is_jitted

from netjoin_workers.core.batching import split_range
from netjoin_workers.core.errors import OptionError
from netjoin_workers.core.ragged import Ragged
from netjoin_workers.core.registry import declare_choice
from netjoin_workers.jit import Array
from netjoin_workers.jit.intrinsics import intrinsic, prefetch_row, unpack_arguments
from netjoin_workers.spaces.base import Side, Values, Vectors
from netjoin_workers.spaces.function_digest import compute_function_digest
from netjoin_workers.spaces.pivots import PivotSpace, UnverifiedSpace, compute_distance_matrix, find_axiom_violation

# The check of the metric axioms calls the function for every pair of its rows, so it uses few.
_AXIOM_ROW_COUNT = 20  # random rows, and as many again that are near one row
_AXIOM_CANDIDATE_COUNT = 256  # the rows among which the near ones are selected

_BATCH_BYTES = 1 << 20  # of the Python objects that are passed to an interpreted function
_PAIR_OVERHEAD_BYTES = 200  # for the headers of a pair's two objects
_PREFETCH_PAIR_COUNT = 16
_PREFETCH_BYTES = 256


@intrinsic
def _get_data_pointer(_context: Any, array: Any) -> Any:
    """Return the address of an array's first item, in a kernel."""
    return numba.types.CPointer(array.dtype)(array), lambda *arguments: unpack_arguments(*arguments)[0].data


@functools.lru_cache(maxsize=16)
def _compile_pair_loop(function: Any, dimensions: int) -> Any:
    """Return a kernel that has both arguments as constants, so that `function` is inlined and its loops unrolled."""

    def compute_pair_distances(
        left: Array, right: Array, left_indices: Array, right_indices: Array, row_buffers: Array, distances: Array
    ) -> None:
        """Write float64 `(pair_count,)` `distances`. `row_buffers`, float64 `(2, dimensions)`, holds the last pair."""
        # The function receives copies, so it cannot modify the rows. Views of an address are not reference-counted.
        left_row = carray(_get_data_pointer(row_buffers[0]), dimensions)
        right_row = carray(_get_data_pointer(row_buffers[1]), dimensions)
        for pair in range(len(distances)):
            later_pair = min(pair + _PREFETCH_PAIR_COUNT, len(right_indices) - 1)
            prefetch_row(right, right_indices[later_pair], _PREFETCH_BYTES)
            i, j = np.uint32(left_indices[pair]), np.uint32(right_indices[pair])
            for column in range(dimensions):
                left_row[column], right_row[column] = left[i, column], right[j, column]
            distances[pair] = function(left_row, right_row)

    return numba.njit(nogil=True)(compute_pair_distances)


def _convert_to_arguments(values: Values) -> list[Any]:
    """Return each row as the function takes it: a float64 vector, or a str."""
    if not isinstance(values, Ragged):
        return list(values.astype(np.float64, copy=False))
    text = str(values.items.data, "utf-32-le")
    return [text[start:stop] for start, stop in pairwise(values.starts.tolist())]


@dataclass(frozen=True)
class Function(UnverifiedSpace):
    """A user-defined distance.

    Args:
        function: Takes a left row and a right row, and returns their distance.
        prune: If False, the function is never assumed to be a metric, and every pair is compared.
    """

    function: Callable[[Any, Any], float]
    prune: bool = declare_choice(True)
    usual: float = field(default=0.0, repr=False, compare=False, kw_only=True)  # the median distance in a sample

    name = "function"
    input_type = "any"
    is_user_defined = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise OptionError(f"`function` is {self.function!r:.60}. Pass a Python function that takes two rows.")
        super().__post_init__()
        if not self.prune:
            object.__setattr__(self, "flaw", f"{self._function_name} was given with prune=False")

    @property
    def _function_name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    @functools.cached_property
    @override
    def spec(self) -> str:
        """Cached, since a function may modify the state that its digest covers."""
        options = "" if self.prune else ", prune=False"
        return f"{self.name}(<{self._function_name} {compute_function_digest(self.function)}>{options})"

    @property
    @override
    def is_interpreted(self) -> bool:
        has_text_rows = self.pivots is not None and isinstance(self.pivots.values, Ragged)
        return has_text_rows or not is_jitted(self.function)

    @property
    @override
    def absolute_error(self) -> float:
        """Covers the error of an angle that is computed from its cosine."""
        return 2e-7 * self.usual

    @override
    def prepare_rows(self, values: Values, side: Side) -> Vectors:
        if isinstance(values, Ragged):
            return Vectors(values, np.zeros(len(values)))
        return super().prepare_rows(values, side)

    @override
    def fit(self, sample: Vectors, largest_norm: float, rng: np.random.Generator) -> Self:
        space = self._check_axioms(sample) if self.prune else self
        return PivotSpace.fit(space, sample, largest_norm, rng)

    def _check_axioms(self, sample: Vectors) -> Self:
        """Test every triangle among random rows and rows that are close together. Return a copy with the outcome."""
        candidates = sample.take(slice(_AXIOM_CANDIDATE_COUNT))
        distances_from_first = compute_distance_matrix(self, sample.take(slice(1)), candidates)[0]
        near_indices = np.argsort(distances_from_first, kind="stable")[:_AXIOM_ROW_COUNT]
        rows = sample.take(np.union1d(near_indices, np.arange(len(near_indices))))
        distances = compute_distance_matrix(self, rows, rows)
        space = replace(self, usual=float(np.median(distances)))
        if violation := find_axiom_violation(distances, space.absolute_error):
            space = replace(space, flaw=f"{self._function_name} {violation}")
            space.warn_if_not_metric()
        return space

    @override
    def compute_distances(self, left: Vectors, right: Vectors, left_indices: Array, right_indices: Array) -> Array:
        arguments = left.values, right.values, left_indices, right_indices
        if is_jitted(self.function) and not isinstance(left.values, Ragged):
            distances = self._call_compiled(*arguments)
        else:
            distances = np.fromiter(self._call_interpreted(*arguments), np.float64)
        if len(distances) and not (distances.min() >= 0 and distances.max() < np.inf):
            pair = np.flatnonzero(~((distances >= 0) & (distances < np.inf)))[:1]
            (left_row,) = _convert_to_arguments(left.values[left_indices[pair]])
            (right_row,) = _convert_to_arguments(right.values[right_indices[pair]])
            raise self._create_error(f"returned {distances[pair[0]]}", left_row, right_row)
        return distances

    def _call_compiled(self, left: Array, right: Array, left_indices: Array, right_indices: Array) -> Array:
        pair_loop = _compile_pair_loop(self.function, left.shape[1])
        row_buffers = np.empty((2, left.shape[1]))
        distances = np.empty(len(left_indices))
        try:
            pair_loop(left, right, left_indices, right_indices, row_buffers, distances)
        except numba.NumbaError as error:
            raise OptionError(
                f"Numba cannot compile the metric {self._function_name}. "
                "It must take two float64 vectors and return a number."
            ) from error
        except Exception as error:
            raise self._create_error(f"raised {error!r}", *row_buffers) from error
        return distances

    def _call_interpreted(
        self, left: Values, right: Values, left_indices: Array, right_indices: Array
    ) -> Iterator[float]:
        function = self.function
        row_bytes = max(values.nbytes // max(len(values), 1) for values in (left, right))
        for batch in split_range(len(left_indices), _BATCH_BYTES // (_PAIR_OVERHEAD_BYTES + 2 * row_bytes)):
            for left_row, right_row in zip(
                _convert_to_arguments(left[left_indices[batch]]),
                _convert_to_arguments(right[right_indices[batch]]),
                strict=True,
            ):
                try:
                    distance = float(function(left_row, right_row))
                except Exception as error:
                    raise self._create_error(f"failed with {error!r:.200}", left_row, right_row) from error
                yield distance

    def _create_error(self, outcome: str, left_row: Any, right_row: Any) -> OptionError:
        rows = " and ".join(f"{row if isinstance(row, str) else row.tolist()!r:.80}" for row in (left_row, right_row))
        return OptionError(
            f"The metric {self._function_name} {outcome} for {rows}. It must return a finite, non-negative distance: "
            "subtract a similarity from its maximum, and return more than `radius` for rows that must not match."
        )
