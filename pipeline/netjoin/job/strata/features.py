"""The features by which left rows are stratified. Search stores one table of them for each query shard."""

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.job.context import JobContext
from netjoin.job.random_streams import RandomStream, create_rng
from netjoin.job.store_keys import ShardKey
from netjoin.storage import Columns
from netjoin_workers.core.batching import split_range
from netjoin_workers.geometry.bounds import compute_half_norms, compute_products
from netjoin_workers.partitioners import rnet
from netjoin_workers.partitioners.kmeans import assign_to_centres, find_centres
from netjoin_workers.shards.query_block import QueryBlock

REFERENCE_ROW_COUNT = 1024  # of the sample from which regions and anchors are taken
_REGION_COUNT = 64
_ANCHOR_COUNT = 384
_ANCHOR_DIMENSIONS = 48
_BLOCK_VALUES = 1 << 17  # bounds the temporary arrays
_MIN_LENGTH = 1e-30  # these two keep a ratio finite in float32
_MAX_RATIO = 1e30


def _compute_coordinates(queries: QueryBlock, block: slice) -> Array:
    """Return the leading coordinates of queries[block], relative to one origin for all leaves."""
    dimensions, leaves = queries.transform.coarse_dimensions, queries.leaves[block]
    origins = queries.transform.leaf_coordinates[leaves[0] : leaves[-1] + 1, :dimensions].astype(np.float32)
    return np.asarray(queries.coordinates[block, :dimensions] + origins[leaves - leaves[0]])


def save_reference_points(job: JobContext, sample: QueryBlock) -> None:
    """Store the regions' centres and the anchors, from a uniform sample of left rows."""
    coordinates, row_ids = _compute_coordinates(sample, slice(None)), sample.points.row_ids
    rng = create_rng(job.options.seed, RandomStream.REFERENCE_POINTS, job.attempt)
    centres, _ = find_centres(coordinates, _REGION_COUNT, rnet.select_seeds, rng)
    indices = rng.permutation(np.unique(row_ids, return_index=True)[1])[:_ANCHOR_COUNT]
    arrays = {"centres": centres, "anchors": coordinates[indices, :_ANCHOR_DIMENSIONS], "anchor_rows": row_ids[indices]}
    job.store.write_arrays(job.keys.reference_points, arrays)


def _compute_anchor_distances(coordinates: Array, row_ids: Array, anchors: Array, anchor_rows: Array) -> Array:
    """Return each row's distance from the nearest anchor other than itself."""
    coordinates = np.ascontiguousarray(coordinates[:, : anchors.shape[1]])
    nearest, _ = assign_to_centres(coordinates, anchors)
    anchor_indices = np.flatnonzero(np.isin(row_ids, anchor_rows))
    scores = compute_half_norms(anchors) - compute_products(coordinates[anchor_indices], anchors)
    nearest[anchor_indices] = np.where(row_ids[anchor_indices, None] == anchor_rows, np.inf, scores).argmin(axis=1)
    return np.asarray(np.sqrt(2 * compute_half_norms(coordinates - anchors[nearest])))


def save_features(job: JobContext, shard_key: ShardKey, queries: QueryBlock, bounds: Array, residuals: Array) -> None:
    """Store a query shard's features, from the k-th distances `bounds` and the `residuals` outside the axes."""
    transform, points, key = queries.transform, queries.points, job.keys.reference_points
    reference = job.store.get_or_load(key, lambda: job.store.read_arrays(key))
    regions = np.empty(len(queries), np.int32)
    density = queries.compute_search_radius(bounds)
    for block in split_range(len(queries), _BLOCK_VALUES // transform.coarse_dimensions):
        coordinates = _compute_coordinates(queries, block)
        regions[block], _ = assign_to_centres(coordinates, reference["centres"])
        # A radius caps the k-th distance. The rows at that cap would be just those whose matches were all missed.
        if job.options.radius is not None:
            row_ids, anchors = points.row_ids[points.starts[block]], reference["anchors"]
            density[block] = _compute_anchor_distances(coordinates, row_ids, anchors, reference["anchor_rows"])
    trailing_lengths = np.sqrt(
        residuals**2 + 2 * compute_half_norms(queries.coordinates[:, transform.coarse_dimensions :])
    )
    columns = {
        "query_index": np.arange(len(queries), dtype=np.int32),
        "bound": bounds.copy(),
        "density": density.astype(np.float32),
        "residual": np.minimum(trailing_lengths / np.maximum(density, _MIN_LENGTH), _MAX_RATIO).astype(np.float32),
        "region": regions.astype(np.uint8),
        "group": np.maximum(transform.group_labels[queries.leaves], -1).astype(np.int32),
    }
    if len(points.row_ids) > len(points):
        query_indices = np.repeat(columns["query_index"], points.count_copies())
        columns = {name: column[query_indices] for name, column in columns.items()}
    job.store.write(job.keys.get_features_key(shard_key), columns | {"row": points.row_ids})


def load_features(job: JobContext, shard_key: ShardKey) -> Columns:
    """Return a table with an entry for each row of the query shard. Copies share a `query_index`."""
    return job.store.read(job.keys.get_features_key(shard_key))


def remove_features(job: JobContext) -> None:
    job.store.remove(job.keys.features_prefix)
