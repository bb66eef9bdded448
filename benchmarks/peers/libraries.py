"""FAISS, ScaNN and PyNNDescent behind one interface. Each is imported only in the worker process that times it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import ceil, isqrt
from typing import Any

import numpy as np

from benchmarks.harness.machine import count_cores
from benchmarks.harness.timing import Parameters
from benchmarks.harness.workload import Workload

type Neighbours = tuple[np.ndarray, np.ndarray]  # right rows and distances, each of shape (query_count, k)
type Search = Callable[[np.ndarray, int, Parameters], Neighbours]

FAISS_BATCH_ROWS = 4096  # FAISS's own BLAS block size; fast-scan builds lookup tables for a whole batch at once
KMEANS_ITERATIONS = 8
TRAINING_ROWS_PER_LIST = 32
# The initial guesses of tuning, for recall 0.95 on each public set.
INITIAL_NPROBE = {"fashion": 8, "minilm": 32, "sift": 48, "wordvec": 128}
INITIAL_GRAPH_DEGREE = {"fashion": 11, "minilm": 15, "sift": 24, "wordvec": 45}


class Peer(ABC):
    """A library on one workload. For cosine, it receives unit vectors.

    Its parameters combine one entry of `get_build_grid`, one of `search_grid`, and an integer `search_width` that
    trades time for recall: nprobe for IVF, and efSearch for HNSW.
    """

    search_grid: tuple[Parameters, ...] = ({},)  # in order of decreasing recall
    min_search_width = 1
    miss_exponent = 1.2  # an initial estimate: 1 - recall is proportional to search_width ** -miss_exponent
    supports_query_subset = True

    def __init__(self, workload: Workload) -> None:
        self.is_cosine = workload.metric == "cosine"
        self.dataset_name = workload.left.split("-")[0]

    def get_build_grid(self, dimensions: int) -> list[Parameters]:
        """Return the index parameters to try, the most promising first."""
        return [{}]

    def guess_search_width(self) -> int:
        """Return an initial guess for recall 0.95."""
        return INITIAL_NPROBE[self.dataset_name]

    @abstractmethod
    def build_index(self, vectors: np.ndarray, parameters: Parameters) -> Search: ...

    def to_distances(self, scores: np.ndarray) -> np.ndarray:
        """`scores` are inner products for cosine, and otherwise squared distances."""
        return 1 - scores if self.is_cosine else np.sqrt(np.maximum(scores, 0))


class Faiss(Peer):
    def create_index(self, dimensions: int, factory_string: str) -> Any:
        import faiss

        metric = faiss.METRIC_INNER_PRODUCT if self.is_cosine else faiss.METRIC_L2
        return faiss.index_factory(dimensions, factory_string, metric)

    def search_in_batches(self, index: Any, queries: np.ndarray, k: int) -> Neighbours:
        starts = range(0, len(queries), FAISS_BATCH_ROWS)
        batches = [index.search(queries[start : start + FAISS_BATCH_ROWS], k) for start in starts]
        scores, rows = map(np.concatenate, zip(*batches, strict=True))
        return rows, self.to_distances(scores)


def train_ivf(index: Any, vectors: np.ndarray) -> Any:
    """Train `index` on a prefix of `vectors`, which are shuffled, and return its `IndexIVF`."""
    import faiss

    ivf = faiss.extract_index_ivf(index)
    ivf.cp.niter = KMEANS_ITERATIONS
    ivf.cp.min_points_per_centroid = 1
    index.train(vectors[: ivf.nlist * TRAINING_ROWS_PER_LIST])
    return ivf


class FaissFlat(Faiss):
    def build_index(self, vectors: np.ndarray, parameters: Parameters) -> Search:
        index = self.create_index(vectors.shape[1], "Flat")
        index.add(vectors)
        return lambda queries, k, parameters: self.search_in_batches(index, queries, k)


class FaissIvf(Faiss):
    """Fast-scan codes in `nlist_factor` * sqrt(n) lists, with exact reranking of `refine_factor` * k candidates."""

    search_grid = tuple({"refine_factor": factor} for factor in (25, 10, 4, 2))

    def get_build_grid(self, dimensions: int) -> list[Parameters]:
        if dimensions > 512:
            default = {"pca_dimensions": 128, "code": "RaBitQ", "nlist_factor": 1.5}
            overrides = [{"code": "PQ/2"}, {"pca_dimensions": 256}, {"pca_dimensions": 256, "code": "PQ/2"}]
        else:
            default = {"pca_dimensions": None, "code": "PQ/2", "nlist_factor": 1.5}
            # RaBitQ without PCA was slower than PQ on every set.
            overrides = [{"nlist_factor": 3}, {"code": "PQ/4"}]
        return [default | override for override in [{}, *overrides]]

    def build_index(self, vectors: np.ndarray, parameters: Parameters) -> Search:
        import faiss

        row_count, dimensions = vectors.shape
        nlist = int(parameters["nlist_factor"] * isqrt(row_count))
        code_dimensions = parameters["pca_dimensions"] or dimensions
        transform = f"PCA{code_dimensions}," if parameters["pca_dimensions"] else ""
        codes = {"PQ/2": f"PQ{code_dimensions // 2}x4fs", "PQ/4": f"PQ{code_dimensions // 4}x4fs", "RaBitQ": "RaBitQfs"}
        base_index = self.create_index(dimensions, f"{transform}IVF{nlist},{codes[parameters['code']]}")
        ivf = train_ivf(base_index, vectors)
        index = faiss.IndexRefineFlat(base_index)
        index.add(vectors)

        def search(queries: np.ndarray, k: int, parameters: Parameters) -> Neighbours:
            ivf.nprobe, index.k_factor = parameters["search_width"], parameters["refine_factor"]
            return self.search_in_batches(index, queries, k)

        return search


class FaissHnsw(Faiss):
    min_search_width = 4

    def get_build_grid(self, dimensions: int) -> list[Parameters]:
        grid = [(16, 40, "Flat"), (12, 24, "Flat"), (12, 24, "SQ8"), (8, 16, "Flat")]
        return [dict(zip(("M", "ef_construction", "storage"), values, strict=True)) for values in grid]

    def guess_search_width(self) -> int:
        return 2 * super().guess_search_width()

    def build_index(self, vectors: np.ndarray, parameters: Parameters) -> Search:
        index = self.create_index(vectors.shape[1], f"HNSW{parameters['M']},{parameters['storage']}")
        index.hnsw.efConstruction = parameters["ef_construction"]
        index.train(vectors)
        index.add(vectors)

        def search(queries: np.ndarray, k: int, parameters: Parameters) -> Neighbours:
            index.hnsw.efSearch = parameters["search_width"]
            return self.search_in_batches(index, queries, k)

        return search


class Scann(Peer):
    search_grid = FaissIvf.search_grid

    def get_build_grid(self, dimensions: int) -> list[Parameters]:
        default = {"nlist_factor": 1.5, "dimensions_per_block": 2, "anisotropic": False}
        overrides = [{"dimensions_per_block": 4}]
        overrides.append({"dimensions_per_block": 8} if dimensions > 512 else {"nlist_factor": 3})
        if self.is_cosine:
            overrides.append({"dimensions_per_block": 4, "anisotropic": True})
        return [default | override for override in [{}, *overrides]]

    def build_index(self, vectors: np.ndarray, parameters: Parameters) -> Search:
        import scann

        leaf_count = int(parameters["nlist_factor"] * isqrt(len(vectors)))
        builder = scann.scann_ops_pybind.builder(vectors, 10, "dot_product" if self.is_cosine else "squared_l2")
        builder.set_n_training_threads(count_cores())
        builder.tree(
            leaf_count,
            1,
            training_sample_size=leaf_count * TRAINING_ROWS_PER_LIST,
            training_iterations=KMEANS_ITERATIONS,
            min_partition_size=1,
            spherical=self.is_cosine,
        )
        builder.score_ah(
            parameters["dimensions_per_block"],
            anisotropic_quantization_threshold=0.2 if parameters["anisotropic"] else float("nan"),
            training_sample_size=4096,
            training_iterations=KMEANS_ITERATIONS,
        )
        index = builder.reorder(100).build()
        index.set_num_threads(count_cores())

        def search(queries: np.ndarray, k: int, parameters: Parameters) -> Neighbours:
            rerank_count = parameters["refine_factor"] * k
            rows, scores = index.search_batched_parallel(queries, k, rerank_count, parameters["search_width"])
            return rows.astype(np.int64), self.to_distances(scores)

        return search


class PyNNDescent(Peer):
    """In a self-join the k-NN graph is the result, and `search_width` is its degree. Otherwise it is 100 * epsilon."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.is_self_join = workload.right is None
        if self.is_self_join:
            self.supports_query_subset, self.min_search_width, self.miss_exponent = False, workload.k + 1, 2.5

    def get_build_grid(self, dimensions: int) -> list[Parameters]:
        if self.is_self_join:
            return [{}]
        return [{"graph_degree": ceil(INITIAL_GRAPH_DEGREE[self.dataset_name] * factor)} for factor in (0.7, 1)]

    def guess_search_width(self) -> int:
        return INITIAL_GRAPH_DEGREE[self.dataset_name] if self.is_self_join else 10

    def build_graph(self, vectors: np.ndarray, degree: int) -> Any:
        from pynndescent import NNDescent

        metric = "dot" if self.is_cosine else "euclidean"
        return NNDescent(vectors, metric=metric, n_neighbors=degree, low_memory=False, parallel_batch_queries=True)

    def build_index(self, vectors: np.ndarray, parameters: Parameters) -> Search:
        if self.is_self_join:

            def search(queries: np.ndarray, k: int, parameters: Parameters) -> Neighbours:
                rows, distances = self.build_graph(vectors, parameters["search_width"]).neighbor_graph
                return rows[:, :k], distances[:, :k]

            return search

        index = self.build_graph(vectors, parameters["graph_degree"])
        index.prepare()
        return lambda queries, k, parameters: index.query(queries, k, epsilon=parameters["search_width"] / 100)


FLAT, IVF, SCANN = "faiss-flat", "faiss-ivf", "scann"
# In tuning order: the sooner a fast time is known, the more of the remaining grid is pruned.
APPROXIMATE_PEERS = {IVF: FaissIvf, SCANN: Scann, "faiss-hnsw": FaissHnsw, "pynndescent": PyNNDescent}
PEERS: dict[str, type[Peer]] = {FLAT: FaissFlat, **APPROXIMATE_PEERS}
