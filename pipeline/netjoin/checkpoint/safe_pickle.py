"""Pickles of plain data. Other users may have write access to a shared directory, so loading must not run code."""

import dataclasses
import io
import pickle
import sys
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from netjoin.common import files
from netjoin.common.arrow_arrays import Array

_DIGEST_BYTES = 8


def _rebuild_array(description: Any, shape: tuple[int, ...], content: bytes) -> Array:
    # Unlike NumPy's own pickles, this cannot create an array of object pointers.
    return np.frombuffer(content, descr_to_dtype(description)).reshape(shape).copy()


def _rebuild_scalar(array: Array) -> Any:
    return array[()]


def _rebuild_table(content: bytes) -> pa.Table:
    table = pa.ipc.open_stream(content).read_all()
    table.validate(full=True)
    return table


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> list[Any] | tuple[Any, ...] | None:
        """Sort sets, whose order differs between processes, so that an outcome's digest is reproducible.

        The pickler does not call `reducer_override` for built-in types.
        """
        if type(value) is set:
            return sorted(value, key=repr)
        return tuple(sorted(value, key=repr)) if type(value) is frozenset else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return _rebuild_array, (dtype_to_descr(value.dtype), value.shape, value.tobytes())
        if isinstance(value, np.generic):
            return _rebuild_scalar, (np.asarray(value),)
        if isinstance(value, pa.Table):
            sink = io.BytesIO()
            with pa.ipc.new_stream(sink, value.schema) as writer:
                writer.write_table(value)
            return _rebuild_table, (sink.getvalue(),)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, items: Any) -> set[Any] | frozenset[Any]:
        return set(items) if isinstance(items, list) else frozenset(items)

    def find_class(self, module: str, name: str) -> Any:
        """Allow only netjoin's records and the classes of netjoin_workers, which access no files."""
        target: Any = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if any(target is allowed for allowed in (_rebuild_array, _rebuild_scalar, _rebuild_table, slice, range)):
            return target
        package = target.__module__.partition(".")[0] if isinstance(target, type) else None
        if package == "netjoin_workers":
            return target
        if package == "netjoin" and (issubclass(target, tuple) or dataclasses.is_dataclass(target)):
            return target
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def encode_value(value: object) -> bytes:
    sink = io.BytesIO()
    _Pickler(sink, protocol=5).dump(value)
    return sink.getvalue()


def decode_value(content: bytes) -> Any:
    """Unpickle `content`. Raise UnpicklingError unless it is plain data."""
    try:
        return _Unpickler(io.BytesIO(content)).load()
    except Exception as error:
        raise pickle.UnpicklingError(str(error)) from error


def save_value(location: str, value: object) -> None:
    """Write `value`, preceded by a digest."""
    content = encode_value(value)
    files.write_bytes(location, xxhash.xxh3_64_digest(content) + content)


def load_value(location: str) -> Any:
    """Return the saved value, or None if the file is missing, corrupt or not plain data. Its tasks then rerun."""
    try:
        stored = files.read_bytes(location)
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return decode_value(content) if xxhash.xxh3_64_digest(content) == digest else None
    except files.CorruptFileError, pickle.UnpicklingError:
        return None
