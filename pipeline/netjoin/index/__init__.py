"""Build and change an index. `netjoin.index_format` defines how it is stored and read."""

from netjoin.index.index import Index
from netjoin.index.join_options import resolve_index

__all__ = ["Index", "resolve_index"]
