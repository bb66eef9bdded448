"""One file of an input."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import batched

import pyarrow as pa
import xxhash
from pyarrow.fs import FileSystem

from netjoin.common import files
from netjoin.common.uris import is_uri, redact, resolve_filesystem
from netjoin.errors import InputError
from netjoin.inputs.columns.times import NANOSECONDS_PER_SECOND

_CSV_REMEDY = "Give every row below the header its columns, with quotes around a value that holds the separator."
# The causes, by Arrow's message, that a retry cannot fix.
_PARQUET_REMEDIES = {
    re.compile(r"(?i)(en|de)crypt"): "The file is encrypted, and netjoin takes no keys. Read it with its "
    "`decryption_properties`, and pass the Arrow table or write it without encryption.",
    re.compile(r"(?i)logical type|repetition|(unknown|unsupported) encoding|not yet implemented"): "The file uses a "
    f"type or encoding that pyarrow {pa.__version__} cannot read, such as Parquet's VECTOR type. Upgrade pyarrow, or "
    "write the file again with vectors as LIST columns and the standard encodings.",
}
_PARQUET_MAGIC = b"PAR1"
_MAX_PENDING_CALLS = 4096  # bounds the memory of the futures for a very large listing
_DIGEST_BLOCK_BYTES = 1 << 20


class AccessError(InputError):
    """An object store or disk failed. The failure may be transient."""


@dataclass(frozen=True)
class File:
    """A file as it was when the job began."""

    location: str = field(repr=False)  # a URI may hold keys
    size: int
    mtime_ns: int | None
    partition_keys: dict[str, str | None]
    """The Hive partition keys, from the name=value directories above the file."""
    digest: str | None = None
    """Identifies the rows where `mtime_ns` cannot."""

    @property
    def name(self) -> str:
        return redact(self.location)

    @property
    def path(self) -> str:
        return self.resolve()[1]

    @property
    def stamp(self) -> list[str | int | None]:
        return [self.name, self.size, self.digest or self.mtime_ns]

    def resolve(self) -> tuple[FileSystem, str]:
        return resolve_filesystem(self.location)

    def open(self) -> pa.NativeFile:
        filesystem, path = self.resolve()
        return filesystem.open_input_file(path)

    def open_decompressed(self) -> pa.NativeFile:
        filesystem, path = self.resolve()
        return filesystem.open_input_stream(path)

    def compute_digest(self, side: str) -> str:
        """Hash the content, and the Hive partition keys, which are part of the rows."""
        digest = xxhash.xxh3_128(repr(sorted(self.partition_keys.items())).encode())
        with self.guard_read(side, "bytes"), self.open() as stream:
            while block := stream.read_buffer(_DIGEST_BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    def describe_location(self, side: str) -> str:
        return f"the {side} input's file {self.name}"

    # A table format overrides these four, where its columns and rows differ from those that the file stores.

    def get_schema(self, stored: pa.Schema) -> pa.Schema:
        return stored

    def get_stored_names(self, stored: pa.Schema, names: Sequence[str]) -> list[str]:
        return list(names)

    def count_live_rows(self, start: int, row_count: int) -> int:
        return row_count

    def convert_batch(self, batch: pa.RecordBatch, start: int, names: Sequence[str]) -> pa.RecordBatch:
        """Return the columns `names` of the live rows in a stored `batch`, which begins at the file's row `start`."""
        return batch

    @contextmanager
    def guard_read(self, side: str, format_name: str) -> Iterator[None]:
        """Translate Arrow's errors, and check before and after the block that the file is unchanged."""
        self.check_unchanged(side)
        with self.translate_errors(side, format_name):
            yield
        self.check_unchanged(side)

    @contextmanager
    def translate_errors(self, side: str, format_name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            if isinstance(error, MemoryError):
                raise
            self.check_unchanged(side)
            message = _format_error(error)
            failure = f"Cannot read {self.describe_location(side)} as {format_name}: {redact(message)}."
            for pattern, remedy in _PARQUET_REMEDIES.items():
                if format_name == "Parquet" and pattern.search(message.replace(self.path, "")):
                    raise InputError(f"{failure} {remedy}") from error
            remedy = _CSV_REMEDY if format_name == "CSV" else self._choose_remedy()
            # Arrow gives a lost connection and a damaged page the same type, and neither an errno.
            if isinstance(error, OSError) and (is_uri(self.location) or error.errno):
                raise AccessError(f"{failure} Run the join again. If that fails too: {remedy}") from error
            raise InputError(f"{failure} {remedy}") from error

    def check_unchanged(self, side: str) -> None:
        try:
            filesystem, path = self.resolve()
            info = filesystem.get_file_info(path)
        except OSError as error:
            raise AccessError(
                f"Cannot reach {self.describe_location(side)}: {_format_error(error)}. Run the join again."
            ) from error
        if info.size != self.size or not are_times_equal(info.mtime_ns, self.mtime_ns):
            raise InputError(
                f"The {side} input's file {self.name} was changed or removed after the join began. "
                "Run the join again once nothing is writing to it."
            )

    def _choose_remedy(self) -> str:
        with suppress(OSError), self.open() as stream:
            if stream.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC:
                return "If the file is incomplete or corrupt, restore it or write it again."
            return (
                "An input's files must all be Parquet, or all be named .csv or .tsv. Save this one so, or leave it "
                "out with a glob such as '*.parquet'."
            )
        return "Check that the file exists and that you may read it."


def map_concurrently[Item, Value](function: Callable[[Item], Value], items: Sequence[Item]) -> list[Value]:
    """Call `function` for each item on threads, so that their requests overlap."""
    if len(items) < 2:
        return [*map(function, items)]
    return [
        value
        for batch in batched(items, _MAX_PENDING_CALLS, strict=False)
        for value in files.map_concurrently(function, batch)
    ]


def has_modification_time(mtime_ns: int | None) -> bool:
    """Return False for a missing time, and for the 0 or 1 s that read-only images and package stores set."""
    return mtime_ns is not None and mtime_ns > NANOSECONDS_PER_SECOND


def are_times_equal(first_ns: int | None, second_ns: int | None) -> bool:
    """Compare times, allowing for a listing that has milliseconds where a HEAD response has only seconds."""
    if (
        first_ns is None
        or second_ns is None
        or (first_ns % NANOSECONDS_PER_SECOND and second_ns % NANOSECONDS_PER_SECOND)
    ):
        return first_ns == second_ns
    return abs(first_ns - second_ns) < NANOSECONDS_PER_SECOND


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")
