"""Data sets by name. Each is built on first use, as a Parquet file in the data directory."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.datasets import public, synthetic
from benchmarks.datasets.parquet import read_vectors, to_vector_column, write_dataset
from benchmarks.datasets.synthetic import draw_normal


@dataclass(frozen=True)
class DataDirectory:
    """With a `scale` other than 1, files are in a subdirectory, and a public set is a prefix of the full one."""

    root: Path
    scale: float = 1.0

    @property
    def path(self) -> Path:
        return self.root if self.scale == 1 else self.root / f"scale-{self.scale:g}"

    def scale_rows(self, row_count: int, min_rows: int = 1000) -> int:
        """Scale `row_count`, but not below `min_rows`, which the peers need to train their indexes."""
        return max(round(row_count * self.scale), min(row_count, min_rows))

    def ensure_file(self, name: str) -> Path:
        path = self.path / f"{name}.parquet"
        if not path.exists():
            print(f"Building {path}", file=sys.stderr)
            write_dataset(build_dataset(self, name), path)
        return path

    def read_table(self, name: str) -> pa.Table:
        return pq.read_table(self.ensure_file(name))

    def read_vectors(self, name: str) -> np.ndarray:
        return read_vectors(self.ensure_file(name))

    def read_strings(self, name: str, column: str = "text") -> list[str]:
        return self.read_table(name)[column].to_pylist()

    def read_cities(self) -> np.ndarray:
        """Return (n, 2) float64 latitudes and longitudes, in degrees."""
        table = self.read_table("cities")
        return np.column_stack([table["lat"], table["lon"]]).astype(np.float64)


# "sift-a" is the subset "a" of the public set "sift".
SUBSETS: dict[str, Callable[[DataDirectory, pa.Table], pa.Table]] = {
    "a": lambda data, table: table[: len(table) // 2],
    "b": lambda data, table: table[len(table) // 2 :],
    "test": lambda data, table: table.filter(table["split"].to_numpy() == "test"),
    "train": lambda data, table: table.filter(table["split"].to_numpy() == "train"),
    "100": lambda data, table: table[:100],
    "rest": lambda data, table: table[100:],
    "1k": lambda data, table: table[:1000],
    "30k": lambda data, table: table[: data.scale_rows(30_000)],
    "100k": lambda data, table: table[: data.scale_rows(100_000)],
}


def read_prefix(data: DataDirectory, name: str, row_count: int) -> np.ndarray:
    return data.read_vectors(name)[: data.scale_rows(row_count)]


def generate_half_copies(data: DataDirectory, rng: np.random.Generator) -> np.ndarray:
    """Half of the rows are duplicates, with a Zipf distribution: a few originals have thousands."""
    originals = read_prefix(data, "sift", 60_000)
    copies = originals[synthetic.draw_zipf(rng, len(originals), len(originals))]
    return rng.permutation(np.concatenate([originals, copies]))


def generate_near_copies(data: DataDirectory, rng: np.random.Generator) -> np.ndarray:
    """Groups of about 20 rows, so that the order of all 10 neighbours depends on relative differences of 1e-3."""
    row_count = data.scale_rows(80_000)
    originals = data.read_vectors("minilm")[rng.integers(row_count // 20, size=row_count)]
    return originals + 5e-5 * draw_normal(rng, *originals.shape)


def generate_tight_clusters(data: DataDirectory, rng: np.random.Generator) -> np.ndarray:
    row_count = data.scale_rows(300_000)
    return 1000 * draw_normal(rng, 50, 64)[rng.integers(50, size=row_count)] + draw_normal(rng, row_count, 64)


def generate_float64(data: DataDirectory, rng: np.random.Generator) -> np.ndarray:
    """The jitter gives values that float32 cannot represent."""
    vectors = data.read_vectors("sift-100k")
    return vectors + rng.random(vectors.shape)


def generate_out_of_distribution(data: DataDirectory, rng: np.random.Generator) -> np.ndarray:
    return data.read_vectors("sift")[-data.scale_rows(50_000) :][:, rng.permutation(128)]


# Distributions and dtypes that netjoin's heuristics were not tuned on.
EDGE_CASES: dict[str, Callable[[DataDirectory, np.random.Generator], np.ndarray]] = {
    "d16": lambda data, rng: read_prefix(data, "sift", 400_000) @ draw_normal(rng, 128, 16),
    "d1536": lambda data, rng: np.tanh(read_prefix(data, "minilm", 40_000) @ draw_normal(rng, 384, 1536)),
    "noise": lambda data, rng: draw_normal(rng, data.scale_rows(80_000), 128),
    "tight-clusters": generate_tight_clusters,
    "half-copies": generate_half_copies,
    "near-copies": generate_near_copies,
    "float64": generate_float64,
    "uint8": lambda data, rng: data.read_vectors("sift-100k").astype(np.uint8),
}
MATRICES = EDGE_CASES | {
    "other-distribution": generate_out_of_distribution,
    "blob": lambda data, rng: draw_normal(rng, data.scale_rows(20_000), 16),
}


def generate_tiny_groups(data: DataDirectory) -> Iterable[pa.Table]:
    """Groups of three rows, scattered through the file."""
    group_count = data.scale_rows(1_000_000)
    table = pa.concat_tables(synthetic.generate_skewed_clusters(3 * group_count, 16))
    yield table.append_column("group", pa.array(np.random.default_rng(1).permutation(len(table)) % group_count))


def generate_large_groups(data: DataDirectory) -> Iterable[pa.Table]:
    table = data.read_table("fashion")
    yield pa.table({"vector": table["vector"], "group": table["label"].to_numpy() % 3})


TABLE_STREAMS: dict[str, Callable[[DataDirectory], Iterable[pa.Table]]] = {
    "fashion-grouped": generate_large_groups,
    "tiny-groups": generate_tiny_groups,
    "skewed-1m": lambda data: synthetic.generate_skewed_clusters(data.scale_rows(1_000_000), 128),
    "skewed-6m": lambda data: synthetic.generate_skewed_clusters(
        data.scale_rows(6_000_000), 128, cluster_count=300, noise=0.3
    ),
    "skewed-10m": lambda data: synthetic.generate_skewed_clusters(data.scale_rows(10_000_000), 128),
}


def build_dataset(data: DataDirectory, name: str) -> Iterable[pa.Table]:
    if name in TABLE_STREAMS:
        return TABLE_STREAMS[name](data)
    if name in MATRICES:
        return [pa.table({"vector": to_vector_column(MATRICES[name](data, np.random.default_rng(0)))})]
    if name not in public.BUILDERS:
        source, subset = name.split("-")
        return [SUBSETS[subset](data, data.read_table(source)).select(["vector"])]
    if data.scale == 1:
        return [public.build_public_dataset(name)]
    table = replace(data, scale=1).read_table(name).drop_columns("id")
    return [table[: data.scale_rows(len(table))]]
