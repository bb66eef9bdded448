"""The part of `Result` that the HTML renderers use. `Result` imports them, so they cannot import it."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import pyarrow as pa

from netjoin.output.parts import Part


class ReadableResult(Protocol):
    schema: pa.Schema
    report: dict[str, Any]
    path: str | None
    parts: Sequence[Part]

    def __len__(self) -> int: ...

    def to_batches(self, columns: Sequence[str] | None = None, step: int = 1) -> Iterator[pa.RecordBatch]: ...

    def iter_rejects(self) -> Iterator[pa.RecordBatch]: ...

    def summary(self) -> str: ...
