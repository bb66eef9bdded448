"""The on-disk format of an index, and its readers.

`catalog` has the in-memory records, and `v2` maps them to stored keys and file names. `v1` migrates the previous
format. A change replaces only the catalog file: all other files are immutable.
"""
