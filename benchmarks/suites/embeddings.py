"""Each embedding's distortion, and the recall of the true 5 neighbours among its 100 nearest candidates."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

import netjoin
from benchmarks.datasets.catalog import DataDirectory
from benchmarks.harness.case import Case, Row
from netjoin import embed

ROW_COUNT, QUERY_COUNT, K, CANDIDATE_COUNT = 10_000, 200, 5, 100
METRICS = {"fashion": "euclidean", "glosses": "levenshtein", "rankings": "ulam"}


def generate_cases(options: Namespace) -> Iterator[Case]:
    for label, embedding, name in (
        ("jl", embed.JohnsonLindenstrauss(), "fashion"),
        *(("bourgain", embed.Bourgain(), name) for name in METRICS),
        ("ck", embed.CharikarKrauthgamer(), "rankings"),
        ("ck(256)", embed.CharikarKrauthgamer(256), "rankings"),
    ):
        yield Case(f"{label}, {name}, {METRICS[name]}", measure_embedding, embedding, name, options.data)


def load_rows(name: str, data: DataDirectory) -> pa.Table | np.ndarray:
    row_count = data.scale_rows(ROW_COUNT)
    if name == "rankings":  # permutations of 64 items, from preferences with 8 latent factors
        rng = np.random.default_rng(0)
        return np.argsort(rng.normal(size=(row_count, 8)) @ rng.normal(size=(8, 64)), axis=1)
    dataset, column = {"fashion": ("fashion", "vector"), "glosses": ("minilm", "text")}[name]
    return data.read_table(dataset)[:row_count].select([column])


def find_neighbours(rows: pa.Table | np.ndarray, metric: Any, k: int) -> np.ndarray:
    return netjoin.join(rows[:QUERY_COUNT], rows[QUERY_COUNT:], metric=metric, k=k).to_arrays().rows


def measure_embedding(embedding: Any, name: str, data: DataDirectory) -> Iterator[Row]:
    rows = load_rows(name, data)
    fitted = embed.fit(embedding, rows, metric=METRICS[name])
    *_, worst, typical = fitted.distortion
    expected = find_neighbours(rows, METRICS[name], K)
    candidates = find_neighbours(fitted.transform(rows), fitted.metric, CANDIDATE_COUNT)
    recall = (expected[:, :, None] == candidates[:, None]).any(axis=2).mean()
    distortions = {"worst distortion": f"{worst:.1f}", "typical distortion": f"{typical:.1f}"}
    yield Row({"dimensions": f"{fitted.dimensions:,}", **distortions, "recall": f"{recall:.0%}"})
