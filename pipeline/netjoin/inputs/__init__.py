"""Open any supported input as a `Source`: numbered rows that tasks read in pieces.

`files` opens files, `columns` decodes Arrow columns, and `formats` builds a source from each input format.
"""

from netjoin.inputs.carried import select_carried_columns
from netjoin.inputs.compatibility import check_comparable, find_key_types
from netjoin.inputs.files.file import AccessError, File
from netjoin.inputs.filters import RowFilter, parse_filters
from netjoin.inputs.opening import Csv, NoFilesSelectedError, open_source
from netjoin.inputs.source import Batch, Openable, Piece, Source

__all__ = [
    "AccessError",
    "Batch",
    "Csv",
    "File",
    "NoFilesSelectedError",
    "Openable",
    "Piece",
    "RowFilter",
    "Source",
    "check_comparable",
    "find_key_types",
    "open_source",
    "parse_filters",
    "select_carried_columns",
]
