"""The partition tree: hierarchical k-means on a sample, with each node split at the scale of its own rows.

Its leaves become shards.
"""

from dataclasses import dataclass

import numpy as np

from netjoin_workers.geometry.bounds import compute_half_norms, compute_products, find_nearest_centres
from netjoin_workers.geometry.transform import Embedding
from netjoin_workers.jit import Array
from netjoin_workers.partitioners import Partitioner
from netjoin_workers.partitioners.kmeans import find_centres
from netjoin_workers.spaces.base import Side, Vectors

_MAX_CHILDREN = 64
_MAX_LEAF_SIZE_RATIO = 1.75  # to the target size: a larger node is split
_MIN_LARGE_GROUP_ROWS = 8000  # a smaller `by` group is scanned completely
_MIN_LARGE_GROUP_SAMPLES = 8  # fewer are too few to estimate a group's size
_MEDIAN_SAMPLE_ROWS = 128
_VALUES_PER_BATCH = 1 << 18
_MIN_BATCH_ROWS = 64

# A node of any size is also split if 8-bit codes that span it cannot separate a query's neighbours.
_MIN_RESOLUTION_SPLIT_ROWS = 2000  # in a smaller leaf, even codes that separate nothing cost little
_RESOLUTION_SPLIT_CHILDREN = 8
_MAX_UNRESOLVED_ROWS = 150  # for each query
_RESOLUTION_QUERY_COUNT = 32
_CODE_RANGE = 300  # the approximate diameter of a node, in code units
_MAX_ERROR_DIMENSIONS = 192


def compute_median_row(rows: Array) -> Array:
    """Return the coordinate-wise median of evenly spaced rows."""
    sample = rows[:: max(1, len(rows) // _MEDIAN_SAMPLE_ROWS)]
    median: Array = np.sort(sample.T.copy())[:, len(sample) // 2].copy()
    return median


@dataclass(frozen=True)
class PartitionTree:
    """The first nodes are roots: one for each large `by` group, then some leaves that share the small groups.

    The children of a node are first_child[node] and the child_counts[node] - 1 nodes after it.
    """

    large_groups: Array  # their hashes, ascending
    group_labels: Array  # each node's index into `large_groups`, or a unique negative number if it mixes small groups
    origins: Array  # a point among each node's rows: the origin of its float32 arithmetic, and a leaf's centre
    centres: Array  # each node's k-means centre, relative to its parent's origin
    first_child: Array
    child_counts: Array

    @property
    def leaves(self) -> Array:
        """The node of each leaf."""
        return np.flatnonzero(self.child_counts == 0)

    def find_subtrees(self, leaves: Array, sizes: Array, max_size: int) -> Array:
        """Return the highest node above each of `leaves` whose total of `sizes` is at most `max_size`, or -1."""
        node_count = len(self.child_counts)
        root_count = node_count - int(self.child_counts.sum())
        parents = np.append(np.arange(root_count), np.repeat(np.arange(node_count), self.child_counts))
        nodes = self.leaves[leaves]
        totals = np.bincount(nodes, sizes, node_count)
        for node in reversed(range(root_count, node_count)):  # children come after their parents
            totals[parents[node]] += totals[node]
        while (parent_fits := (totals[parents[nodes]] <= max_size) & (nodes >= root_count)).any():
            nodes = np.where(parent_fits, parents[nodes], nodes)
        return np.where(totals[nodes] <= max_size, nodes, -1)

    def assign_leaves(self, embedding: Embedding, vectors: Vectors, group_hashes: Array, side: Side) -> Array:
        """Return each row's leaf, by descending to the nearest child at each node."""
        nodes = _assign_roots(group_hashes, self.large_groups, int(np.count_nonzero(self.group_labels < 0)))
        batch_size = max(_MIN_BATCH_ROWS, _VALUES_PER_BATCH // max(self.origins.shape[1], _MAX_CHILDREN))
        pending = [np.arange(len(nodes))]
        while pending:
            indices = pending.pop()
            indices = indices[self.child_counts[nodes[indices]] > 0]
            if not len(indices):
                continue
            indices = indices[np.argsort(nodes[indices], kind="stable")]
            for node_indices in np.split(indices, np.flatnonzero(np.diff(nodes[indices])) + 1):
                node = nodes[node_indices[0]]
                first_child = self.first_child[node]
                centres = self.centres[first_child : first_child + self.child_counts[node]]
                half_norms = compute_half_norms(centres)
                has_all_rows = len(node_indices) == len(nodes)  # then a slice avoids a copy
                for start in range(0, len(node_indices), batch_size):
                    span = slice(start, start + batch_size)
                    batch = span if has_all_rows else node_indices[span]
                    rows = embedding.embed_centred(vectors.take(batch), side, self.origins[node])
                    nodes[batch] = first_child + find_nearest_centres(compute_products(centres, rows), half_norms)[0]
                pending.append(node_indices)
        return np.asarray((np.cumsum(self.child_counts == 0) - 1)[nodes])


def _assign_roots(group_hashes: Array, large_groups: Array, mixed_leaf_count: int) -> Array:
    if len(large_groups) > 1:
        large_roots = np.searchsorted(large_groups, group_hashes)
    else:
        large_roots = np.zeros(len(group_hashes), np.int64)
    if not mixed_leaf_count:
        return large_roots
    mixed_roots = len(large_groups) + (group_hashes % np.uint64(mixed_leaf_count)).astype(np.int64)
    return np.where(np.isin(group_hashes, large_groups), large_roots, mixed_roots)


def _are_codes_too_coarse(rows: Array, rows_per_sample: float) -> bool:
    """Return whether 8-bit codes that span these sample rows would leave too many neighbours unresolved."""
    rank = max(1, round(_MAX_UNRESOLVED_ROWS / rows_per_sample))
    if len(rows) <= 4 * rank:
        return False
    queries = rows[:: max(1, len(rows) // _RESOLUTION_QUERY_COUNT)]
    half_squares = np.sort(
        compute_half_norms(queries)[:, None] + compute_half_norms(rows) - compute_products(queries, rows), axis=1
    )
    near = np.quantile(half_squares[:, rank], 0.25)
    far = np.median(half_squares[:, -1 - len(rows) // 20])
    # The quantisation error is about sqrt(width / 3) code units, and a neighbourhood should be three errors wide.
    return bool(near * _CODE_RANGE**2 < far * 9 * min(rows.shape[1], _MAX_ERROR_DIMENSIONS) / 3)


def _choose_child_count(rows: Array, rows_per_sample: float, leaf_rows: float, uses_codes: bool) -> int:
    size = len(rows) * rows_per_sample
    count = min(round(size / leaf_rows), _MAX_CHILDREN) if size > _MAX_LEAF_SIZE_RATIO * leaf_rows else 1
    may_split_further = size > _MIN_RESOLUTION_SPLIT_ROWS and count < _RESOLUTION_SPLIT_CHILDREN and leaf_rows < np.inf
    if uses_codes and may_split_further and _are_codes_too_coarse(rows, rows_per_sample):
        count = _RESOLUTION_SPLIT_CHILDREN
    return min(count, len(rows))


def _find_large_groups(group_hashes: Array, rows_per_sample: float, leaf_rows: float) -> tuple[Array, int]:
    """Return the hashes of the groups that get their own roots, and the number of leaves for all other groups."""
    hashes, counts = np.unique(group_hashes, return_counts=True)
    min_rows = min(_MIN_LARGE_GROUP_ROWS, leaf_rows)
    is_large = (counts >= _MIN_LARGE_GROUP_SAMPLES) & (counts * rows_per_sample >= min_rows)
    return hashes[is_large], int(counts[~is_large].sum() * rows_per_sample / leaf_rows) + 1


def build_partition_tree(
    sample: Array,
    group_hashes: Array | None,
    rows_per_sample: float,
    leaf_rows: float,
    partitioner: Partitioner,
    rng: np.random.Generator,
    uses_codes: bool = True,
) -> tuple[PartitionTree, Array]:
    """Return the tree for an embedded sample, and each sample row's leaf. Infinite `leaf_rows` splits nothing."""
    if group_hashes is None:
        group_hashes = np.zeros(len(sample), np.uint64)
        large_groups, mixed_leaf_count = np.zeros(1, np.uint64), 0
    else:
        large_groups, mixed_leaf_count = _find_large_groups(group_hashes, rows_per_sample, leaf_rows)
    row_nodes = _assign_roots(group_hashes, large_groups, mixed_leaf_count)
    sample_median = compute_median_row(sample)

    # One entry for each node. The first four lists grow as nodes are split, and the others as nodes are visited.
    group_labels = [*range(len(large_groups)), *range(-mixed_leaf_count, 0)]
    node_indices = [np.flatnonzero(row_nodes == root) for root in range(len(large_groups))]
    node_indices += [np.arange(0)] * mixed_leaf_count
    centres = [np.zeros(sample.shape[1], np.float32)] * len(group_labels)
    parents = [-1] * len(group_labels)
    origins: list[Array] = []
    first_children = []
    child_counts = []

    for node, indices in enumerate(node_indices):
        row_nodes[indices] = node
        origin = sample_median
        if len(indices):
            origin = compute_median_row(sample[indices[:: max(1, len(indices) // _MEDIAN_SAMPLE_ROWS)]])
        rows = np.empty((len(indices), len(origin)), np.float32)
        np.subtract(sample[indices] if len(indices) < len(sample) else sample, origin, out=rows)

        first_children.append(len(node_indices))
        target_count = _choose_child_count(rows, rows_per_sample, leaf_rows, uses_codes)
        if target_count > 1:
            cell_centres, cells = find_centres(rows, target_count, partitioner, rng)
            if len(used_cells := np.unique(cells)) > 1:
                node_indices.extend(indices[cells == cell] for cell in used_cells)
                centres.extend(cell_centres[used_cells])
        child_count = len(node_indices) - first_children[node]
        child_counts.append(child_count)
        parents.extend([node] * child_count)
        group_labels.extend([group_labels[node]] * child_count)

        if not child_count and parents[node] >= 0:
            # Bounds between shards are tightest around the centres that assigned their rows, if those lie among them.
            centre = origins[parents[node]] + centres[node]
            if compute_half_norms(centre - origin) <= 4 * np.median(compute_half_norms(rows)):
                origin = centre
        origins.append(origin)
    tree = PartitionTree(large_groups, *map(np.array, (group_labels, origins, centres, first_children, child_counts)))
    return tree, np.searchsorted(tree.leaves, row_nodes)
