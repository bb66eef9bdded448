"""Every lower bound that prunes is valid: no pair within a query's search radius is ever excluded."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import netjoin
from netjoin_workers.backends import select_backend
from netjoin_workers.backends.base import Precision, QueryBatch
from netjoin_workers.backends.cpu import CpuShard
from netjoin_workers.backends.cpu.code_cache import ShardCodes
from netjoin_workers.core.predicates import Predicates
from netjoin_workers.geometry import bounds, pca
from netjoin_workers.geometry.transform import Embedding, VectorTransform
from netjoin_workers.jit import make_read_only
from netjoin_workers.partitioners import PARTITIONERS
from netjoin_workers.partitioners.tree import build_partition_tree
from netjoin_workers.shards.probe_lists import select_probes
from netjoin_workers.shards.query_block import QueryBlock
from netjoin_workers.shards.shard import build_shard
from netjoin_workers.shards.shard_bounds import ShardBounds, compute_bounding_region, find_nearest_leaves
from netjoin_workers.spaces import SPACES
from netjoin_workers.spaces.base import Vectors, compute_row_norms
from netjoin_workers.spaces.points import Points
from support import datasets, oracle
from support.comparisons import assert_at_most

PRECISIONS = st.sampled_from([select_backend().fastest_precision, Precision.FLOAT32])


def create_points(rows, row_ids):
    vectors = Vectors(rows, compute_row_norms(make_read_only(rows)))
    return Points.create(vectors, np.empty((len(rows), 0), np.int64), row_ids)


def build_queries_and_shards(left, right, metric, uses_pca, rng):
    """Build them as a join does. The queries keep their order in `left`."""
    partitioner = PARTITIONERS["rnet"]
    vectors = create_points(right, np.arange(len(right))).vectors
    embedding = Embedding.fit(SPACES[metric]().fit(vectors, vectors.norms.max(), None), vectors)
    sample = embedding.embed_absolute(vectors, "right")
    tree, leaves = build_partition_tree(sample, None, 1.0, 50, partitioner, rng)
    centres = tree.origins[tree.leaves]
    if uses_pca:
        projection = pca.fit_projection((sample - centres[leaves]).astype(np.float32), leaves, 100.0, 1e9, rng)
    else:
        projection = pca.create_identity_projection(sample.shape[1])
    transform = VectorTransform(embedding, Predicates(), centres, tree.group_labels[tree.leaves], *projection)
    shards = []
    for leaf in np.unique(leaves):
        row_ids = np.flatnonzero(leaves == leaf)
        points = create_points(right[row_ids], row_ids)
        shards.append(build_shard(transform, points, right[row_ids], "right", leaf, 10, partitioner, rng))
    regions = [compute_bounding_region(transform, shard) for shard in shards]
    shard_bounds = ShardBounds.from_regions(np.unique(leaves), np.arange(len(shards)) // 9, regions)
    # Any leaf is a valid origin for a query, however far away it is.
    query_leaves = np.sort(rng.integers(len(centres), size=len(left)))
    query_points = create_points(left, np.arange(len(left)))
    return QueryBlock.from_points(transform, shard_bounds, query_points, query_leaves), shards


@st.composite
def draw_case(draw):
    """Return (queries, shards, the matrix of exact distances)."""
    dimensions = draw(st.sampled_from([1, 3, 20, 100, 300]))
    seed = draw(st.integers(0, 2**16))
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    generators = [draw(st.sampled_from(datasets.GENERATORS)) for _ in range(2)]
    right = datasets.create_rows(generators[0], 200, dimensions, seed, dtype)
    other_rows = [datasets.create_rows(generator, 15, dimensions, seed + 1, dtype) for generator in generators]
    left = np.concatenate([right[:10], *other_rows])
    metric = draw(st.sampled_from(["euclidean", "cosine", "dot"]))
    queries, shards = build_queries_and_shards(left, right, metric, draw(st.booleans()), np.random.default_rng(seed))
    return queries, shards, oracle.compute_distance_matrix(left, right, metric)


def select_shard_columns(distance_matrix, shard):
    return distance_matrix[:, shard.points.row_ids[shard.points.starts[:-1]]]


@settings(max_examples=120)
@given(draw_case())
def test_no_shard_or_cell_is_nearer_than_its_lower_bound(case):
    queries, shards, distance_matrix = case
    query_indices = np.arange(len(queries))
    for shard_id, shard in enumerate(shards):
        distances = select_shard_columns(distance_matrix, shard)
        search_radii = queries.compute_search_radius(distances.min(axis=1))
        (candidate,) = queries.find_candidate_shards(search_radii, np.array([shard_id]))
        np.testing.assert_array_equal(candidate.query_indices, query_indices)

        coordinates = queries.get_shard_coordinates(shard_id, query_indices, shard.coarse_dimensions)
        centres = shard.centroids.centres
        products = bounds.compute_products(centres, coordinates)
        pivots = bounds.find_pivots(coordinates, centres)
        errors = queries.compute_errors(shard_id, query_indices)
        for cell, lower_bounds in enumerate(bounds.compute_lower_bounds(products, centres, shard.cell_regions, pivots)):
            search_radii = queries.compute_search_radius(distances[:, shard.cells == cell].min(axis=1))
            assert_at_most(lower_bounds, search_radii + errors)


@settings(max_examples=15)
@given(draw_case())
def test_a_query_considers_the_same_nearby_shards_in_any_block(case):
    queries, _, _ = case
    search_radii = queries.compute_search_radius(np.full(len(queries), np.inf))
    actual = [[] for _ in range(len(queries))]
    for shard_id, query_indices, _ in queries.find_nearby_candidate_shards(search_radii, 2):
        for query in query_indices:
            actual[query].append(shard_id)
    shard_leaves = queries.shard_bounds.leaves
    assert actual == [find_nearest_leaves(queries.transform, leaf, shard_leaves, 2).tolist() for leaf in queries.leaves]


@settings(max_examples=120)
@given(draw_case(), PRECISIONS, st.sampled_from([1 / 64, 1, 1.3, 50]), st.integers(0, 30))
def test_range_search_returns_every_point_in_range_once_at_any_scale(case, precision, scale_factor, rank):
    queries, shards, distance_matrix = case
    backend = select_backend()
    query_indices = np.arange(len(queries))
    for shard_id, shard in enumerate(shards):
        distances = select_shard_columns(distance_matrix, shard)
        max_distances = np.sort(distances, axis=1)[:, min(rank, len(shard.points) - 1)]
        search_radii = queries.compute_search_radius(max_distances) + queries.compute_errors(shard_id, query_indices)
        coordinates = queries.get_shard_coordinates(shard_id, query_indices)

        codec, _, checkpoints, _, _ = backend.prepare_shard(shard, coordinates, precision, prefer_reuse=False)
        scale = scale_factor * codec.choose_scale(coordinates, shard.coordinates)
        point_order = np.arange(len(shard.points))
        packed = codec.pack_points(shard.coordinates, point_order, shard.cell_starts, checkpoints, scale)
        prepared = CpuShard(codec, ShardCodes(packed, scale, point_order), checkpoints, shard.points.keys, None)
        costs = np.zeros((shard.cell_count, len(queries)), np.float32)
        all_probes = select_probes(costs, np.ones(len(queries), np.float32))
        batch = QueryBatch(coordinates, all_probes, Predicates(), queries.points.keys)
        candidates = backend.search_range(prepared, batch, search_radii, distances.size + 1).fetch_candidates()

        pair_counts = np.zeros(distances.shape, int)
        np.add.at(pair_counts, (candidates.batch_indices, candidates.point_indices), 1)
        np.testing.assert_array_equal(np.where(distances <= max_distances[:, None], pair_counts, 1), 1)


def test_lower_bounds_prune_most_pairs():
    rows = datasets.create_rows(datasets.generate_gaussian, 3000, 2)
    work = netjoin.join(rows, k=3, shard_rows=200).report["work"]
    assert work["shard_pairs_skipped"] > 2 * work["shard_pairs_run"]
    assert work["distances_scored"] < 0.05 * len(rows) ** 2
