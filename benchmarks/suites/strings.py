"""Exact edit-distance and Hamming joins, against RapidFuzz, symspellpy and FAISS."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import product

import faiss
import numpy as np
import pyarrow as pa
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein
from symspellpy import SymSpell, Verbosity
from symspellpy.editdistance import DistanceAlgorithm, EditDistance

import netjoin
from benchmarks.datasets.catalog import DataDirectory
from benchmarks.datasets.parquet import to_binary_column
from benchmarks.harness.case import Case, Row
from benchmarks.harness.comparison import Baseline, compare_in_process

PEER_QUERY_COUNT = 1000
CHECKED_QUERY_COUNT = 100


def generate_cases(options: Namespace) -> Iterator[Case]:
    data = options.data
    for k in (1, 5):
        yield Case(f"typos x words, k={k}", compare_typos, data, k)
    yield Case("halves of the city names, k=5", compare_halves, data, "cities", "name", peer_query_count=2000)
    yield Case("halves of the glosses, k=5", compare_halves, data, "minilm", "text", peer_query_count=1000)
    yield Case("typos x words, radius=2", compare_with_symspell, data, radius=2)
    for bit_count, query_count in product((64, 256), (1000, 10_000)):
        name = f"{bit_count}-bit hashes, {query_count:,} queries, k=10"
        yield Case(name, compare_hashes, bit_count, data.scale_rows(query_count), data.scale_rows(1_000_000))


def compare_typos(data: DataDirectory, k: int) -> Iterator[Row]:
    yield compare_with_rapidfuzz(data.read_strings("typos"), data.read_strings("words"), k, 600, target=10)


def compare_halves(data: DataDirectory, name: str, column: str, peer_query_count: int) -> Iterator[Row]:
    strings = data.read_strings(name, column)
    yield compare_with_rapidfuzz(strings[::2], strings[1::2], 5, peer_query_count, target=3)


def compare_with_rapidfuzz(left: list[str], right: list[str], k: int, peer_query_count: int, target: float) -> Row:
    """RapidFuzz only computes the distance matrix. Selecting the top k from it is not timed."""
    join, queries = partial(netjoin.join, metric="levenshtein", k=k, progress=False), left[:peer_query_count]
    join(left[:100], right[:100])
    cdist = partial(process.cdist, queries, right, scorer=Levenshtein.distance, dtype=np.uint16, workers=-1)
    baselines = {"RapidFuzz": Baseline(cdist, len(queries) / len(left))}
    row, results = compare_in_process(lambda: join(left, right).to_arrays(), baselines, target)
    matrix, actual = results["RapidFuzz"][:CHECKED_QUERY_COUNT], results["netjoin"]
    expected_rows = np.array([np.argsort(distances, kind="stable")[:k] for distances in matrix])
    np.testing.assert_array_equal(actual.rows[: len(matrix)], expected_rows)
    np.testing.assert_array_equal(actual.distances[: len(matrix)], np.take_along_axis(matrix, expected_rows, axis=1))
    return row


def compare_with_symspell(data: DataDirectory, radius: int) -> Iterator[Row]:
    typos, words = data.read_strings("typos"), data.read_strings("words")
    queries = typos[:PEER_QUERY_COUNT]

    def build_index() -> SymSpell:
        index = SymSpell(radius, distance_comparer=EditDistance(DistanceAlgorithm.LEVENSHTEIN_FAST))
        for word in words:
            index.create_dictionary_entry(word, 1)
        return index

    def search_index(index: SymSpell) -> list[set[str]]:
        return [{match.term for match in index.lookup(query, Verbosity.ALL, radius)} for query in queries]

    join = partial(netjoin.join, metric="levenshtein", radius=radius, progress=False)
    join(words[:20_000], words[:20_000])
    baselines = {"symspellpy": Baseline(search_index, len(queries) / len(typos), build_index)}
    row, results = compare_in_process(lambda: join(typos, words).to_sparse(), baselines, target=1)
    for query_index, (query, candidates) in enumerate(zip(queries, results["symspellpy"], strict=True)):
        expected = {word for word in candidates if Levenshtein.distance(word, query) <= radius}
        actual = {words[index] for index in results["netjoin"][query_index : query_index + 1].indices}
        assert expected <= actual, f"query {query!r}: netjoin missed {expected - actual}"
    yield row


def compare_hashes(bit_count: int, query_count: int, right_count: int) -> Iterator[Row]:
    codes = np.random.default_rng(0).integers(256, size=(query_count + right_count, bit_count // 8), dtype=np.uint8)
    left, right = np.split(codes, [query_count])
    queries = left[:PEER_QUERY_COUNT]

    def run_join(*sides: np.ndarray) -> np.ndarray:
        tables = [pa.table({"x": to_binary_column(side)}) for side in sides]
        return netjoin.join(*tables, on="x", metric="hamming", k=10, progress=False).to_arrays().distances

    def build_index(use_heap: bool) -> faiss.IndexBinaryFlat:
        index = faiss.IndexBinaryFlat(bit_count)
        index.use_heap = use_heap
        index.add(right)
        return index

    run_join(left[:100], right[:100])
    baselines = {
        label: Baseline(
            lambda index: index.search(queries, 10)[0], len(queries) / len(left), partial(build_index, heap)
        )
        for label, heap in (("FAISS", True), ("FAISS counting", False))
    }
    row, results = compare_in_process(partial(run_join, left, right), baselines, target=2)
    np.testing.assert_array_equal(results["netjoin"][: len(queries)], results["FAISS"])
    yield row
