"""The `normalize` option: Unicode normalization of the text that is compared."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa

Normalization = Literal["nfc", "none", "fold"]

# Only the generic diacritics: other combining marks are vowels or voicing marks, and U+0338 negates an operator.
_ACCENTS = re.compile("[\u0300-\u0337\u0339-\u036f]")


def _fold_text(text: str) -> str:
    if text.isascii():
        return " ".join(text.lower().split())
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return " ".join(unicodedata.normalize("NFC", _ACCENTS.sub("", decomposed)).split())


_CONVERTERS: dict[str, Callable[[str], str]] = {"nfc": partial(unicodedata.normalize, "NFC"), "fold": _fold_text}


def _is_nfc(column: pa.Array) -> bool:
    """Check the whole column in one call: every substring of NFC text is NFC. So is all text below U+0300."""
    offset_type = np.int64 if pa.types.is_large_string(column.type) else np.int32
    offsets = np.frombuffer(column.buffers()[1], offset_type, column.offset + len(column) + 1)
    data = np.frombuffer(column.buffers()[2] or b"", np.uint8)[offsets[column.offset] : offsets[-1]]
    return bool(data.max(initial=0) < 0xCC) or unicodedata.is_normalized("NFC", str(data.data, "utf-8", "replace"))


def normalize_text(column: pa.Array, normalize: str) -> pa.Array:
    """Normalize a string or large_string array. Invalid UTF-8 passes through, for the decoder to report."""
    if normalize == "none" or column.null_count == len(column) or (normalize == "nfc" and _is_nfc(column)):
        return column
    convert = _CONVERTERS[normalize]
    values = [
        value and convert(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        for value in column.cast(pa.large_binary()).to_pylist()
    ]
    return pa.array(values, pa.large_binary()).view(pa.large_string())


def normalize_key(column: pa.Array, normalize: str) -> pa.Array:
    """Normalize keys of `by`, `where` and `filters`. "fold" means NFC here: folding would merge distinct groups."""
    return normalize_text(column, "nfc") if normalize != "none" and pa.types.is_large_string(column.type) else column
