"""Exact sparse cosine joins of character-trigram TF-IDF vectors with k=10, against sparse_dot_topn."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import TfidfVectorizer
from sparse_dot_topn import sp_matmul_topn

import netjoin
from benchmarks.datasets.catalog import DataDirectory
from benchmarks.harness.case import Case, Row
from benchmarks.harness.comparison import Baseline, compare_in_process
from benchmarks.harness.machine import count_cores

PEER_QUERY_STRIDE = 8
WARM_UP_ROWS = 9000


def generate_cases(options: Namespace) -> Iterator[Case]:
    compare = partial(compare_top_k, options.data)
    yield Case("city names", compare, "cities", "name")
    yield Case("city names, cosine above 0.8", compare, "cities", "name", min_similarity=0.8)
    yield Case("a tenth of the city names", compare, "cities", "name", rows=slice(None, None, 10))
    yield Case("20,000 glosses", compare, "minilm", "text", rows=slice(20_000))


def compare_top_k(
    data: DataDirectory, name: str, column: str, rows: slice = slice(None), min_similarity: float | None = None
) -> Iterator[Row]:
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), strip_accents="unicode")
    matrix = vectorizer.fit_transform([text for text in data.read_strings(name, column) if text.strip()])[rows]

    def search(transposed: csr_matrix) -> csr_matrix:
        queries = matrix[::PEER_QUERY_STRIDE]
        return sp_matmul_topn(queries, transposed, 10, min_similarity, sort=True, n_threads=count_cores())

    join = partial(netjoin.join, metric="cosine", k=10, radius=min_similarity and 1 - min_similarity)
    join(matrix[:WARM_UP_ROWS], matrix[:WARM_UP_ROWS])
    baselines = {"sparse_dot_topn": Baseline(search, 1 / PEER_QUERY_STRIDE, matrix.T.tocsr)}
    row, results = compare_in_process(lambda: join(matrix, matrix).to_arrays(), baselines, target=2)
    similarity_sums = (1 - results["netjoin"].distances[::PEER_QUERY_STRIDE]).clip(0).sum(axis=1)
    np.testing.assert_allclose(similarity_sums, results["sparse_dot_topn"].sum(axis=1).A1, atol=1e-9)
    yield row
