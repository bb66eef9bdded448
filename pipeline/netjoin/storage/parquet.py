"""The store of a job on disk or on a cluster: one Parquet file for each table, one row group for each bucket."""

import io
import itertools
import json
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from netjoin.common import files
from netjoin.common.arrow_arrays import Array
from netjoin.common.uris import join_path
from netjoin.storage.cache import Cache
from netjoin.storage.rss_monitor import RssMonitor
from netjoin.storage.serialization import compute_digests, from_table, to_table
from netjoin.storage.store import RowSelection, Store, select_all_rows
from netjoin_workers.core.ragged import Ragged

_RSS_GROWTH_PER_CACHE_BYTE = 2.0  # the cache and the tasks each get half of the limit
_WRITE_OPTIONS = {"use_dictionary": False, "compression": "none", "write_statistics": False}
_DIGESTS_METADATA_KEY = "digests {index}"  # also in stored indexes


class _ProcessState(NamedTuple):
    """What all unpickled copies of a store share within one process."""

    cache: Cache
    rss_monitor: RssMonitor


_process_states: dict[str, _ProcessState] = {}


@dataclass(frozen=True)
class ParquetStore(Store):
    """`directory` is a path or a URI. Reading a missing or corrupt file raises CorruptFileError.

    Digests in the footer verify NumPy columns, since Parquet's page checksums would double the time to move them.
    """

    directory: str = field(repr=False)  # a URI may hold credentials
    cache_bytes: int
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # stores with the same one share a cache

    max_buckets = 100  # each receiver decodes the entire footer

    def _get_process_state(self) -> _ProcessState:
        if self.token not in _process_states:
            rss_monitor = RssMonitor(_RSS_GROWTH_PER_CACHE_BYTE * self.cache_bytes)
            _process_states.setdefault(self.token, _ProcessState(Cache(self.cache_bytes), rss_monitor))
        return _process_states[self.token]

    def write_buckets(self, name: str, buckets: Iterable[RowSelection]) -> None:
        self._get_process_state().rss_monitor.release_memory_if_needed()
        gathered = (bucket.gather_columns() for bucket in buckets)
        first = next(gathered)
        metadata = {}
        has_arrow_columns = not all(isinstance(column, np.ndarray | Ragged) for column in first.values())
        with (
            files.open_for_writing(join_path(self.directory, f"{name}.parquet")) as stream,
            pq.ParquetWriter(
                stream, to_table(first).schema, write_page_checksum=has_arrow_columns, **_WRITE_OPTIONS
            ) as writer,
        ):
            for index, columns in enumerate(itertools.chain([first], gathered)):
                metadata[_DIGESTS_METADATA_KEY.format(index=index)] = json.dumps(compute_digests(columns))
                table = to_table(columns)
                writer.write_table(table, row_group_size=max(len(table), 1))
            writer.add_key_value_metadata(metadata)

    def read_bucket(self, name: str, index: int, column_names: list[str] | None = None) -> RowSelection:
        self._get_process_state().rss_monitor.release_memory_if_needed()
        with files.open_for_reading(join_path(self.directory, f"{name}.parquet")) as stream:
            file = pq.ParquetFile(stream, page_checksum_verification=True, pre_buffer=False)
            columns = from_table(file.read_row_group(index, column_names, use_threads=False))
            # An older index has page checksums instead.
            stored_digests = file.metadata.metadata.get(_DIGESTS_METADATA_KEY.format(index=index).encode())
            if stored_digests and not compute_digests(columns).items() <= json.loads(stored_digests).items():
                raise ValueError("its checksums do not match")
            return select_all_rows(columns)

    def write_arrays(self, name: str, arrays: dict[str, Array]) -> None:
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **arrays)
        with files.open_for_writing(join_path(self.directory, f"{name}.npz")) as stream:
            stream.write(archive.getbuffer())

    def read_arrays(self, name: str) -> dict[str, Array]:
        with files.open_for_reading(join_path(self.directory, f"{name}.npz")) as file:
            return dict(np.load(io.BytesIO(file.read())))

    def remove(self, prefix: str) -> None:
        files.delete_matching_files(self.directory, lambda name: name.startswith(prefix))

    def get_or_load[Value](
        self, name: str, load: Callable[[], Value], get_size: Callable[[Value], int] | None = None
    ) -> Value:
        cache, rss_monitor = self._get_process_state()
        rss_monitor.release_memory_if_needed()
        return cache.get(name, load, get_size)

    def clear_cache(self) -> None:
        _process_states.pop(self.token, None)
