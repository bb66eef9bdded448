"""Sample inputs for `netjoin demo`."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from netjoin.errors import OutputError

_MARKER_METADATA = {b"netjoin-demo": b"1"}
_TOPIC_COUNT = 50
_DIMENSIONS = 32


def write_samples(directory: Path) -> tuple[Path, Path]:
    """Write queries and data that cluster by topic, as embeddings do. Only earlier sample files are overwritten."""
    queries, data = directory / "queries.parquet", directory / "data.parquet"
    for path in (queries, data):
        if os.path.lexists(path) and not _is_sample(path):
            raise OutputError(
                f"{path} exists and was not written by the demo. Pass another directory: netjoin demo DIR."
            )
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    centres = 3 * rng.standard_normal((_TOPIC_COUNT, _DIMENSIONS))
    # Each file is renamed when it is complete. A partial one would lack the marker, and so block the next run.
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        for path, row_count in ((queries, 2_000), (data, 20_000)):
            topics = rng.integers(_TOPIC_COUNT, size=row_count)
            vectors = (centres[topics] + rng.standard_normal((row_count, _DIMENSIONS))).astype(np.float32)
            columns = {
                "id": [f"{path.stem}-{row}" for row in range(row_count)],
                "topic": topics,
                "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), _DIMENSIONS),
            }
            pq.write_table(pa.table(columns, metadata=_MARKER_METADATA), Path(temporary_directory, path.name))
            os.replace(Path(temporary_directory, path.name), path)
    return queries, data


def _is_sample(path: Path) -> bool:
    try:
        return _MARKER_METADATA.items() <= (pq.read_schema(path).metadata or {}).items()
    except OSError, pa.ArrowInvalid:
        return False
