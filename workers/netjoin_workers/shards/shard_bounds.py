"""The bounding regions of all data shards, and their assignment to shard groups. The driver knows no more of them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netjoin_workers.geometry import bounds
from netjoin_workers.geometry.transform import VectorTransform
from netjoin_workers.jit import Array
from netjoin_workers.partitioners.tree import PartitionTree
from netjoin_workers.shards.shard import Shard

_MAX_HALFSPACES = 384  # of one shard, so that the bounds of all shards grow only linearly
_UNBOUNDED_RADIUS = 1e30
_UNBOUNDED_OFFSET = 1e38
_POWER_ITERATIONS = 8
_LEAF_BITS = 32


class BoundingRegion(NamedTuple):
    """A ball around the leaf's centre, and a half-space towards each of the nearest `leaves`."""

    radius: float
    leaves: Array
    halfspace_offsets: Array


def find_nearest_leaves(transform: VectorTransform, leaf: int, candidate_leaves: Array, max_count: int) -> Array:
    """Return ascending indices into `candidate_leaves` of the nearest that can hold the same groups as `leaf`."""
    indices = np.flatnonzero(transform.group_labels[candidate_leaves] == transform.group_labels[leaf])
    if len(indices) <= max_count:
        return indices
    differences = transform.leaf_coordinates[candidate_leaves[indices]] - transform.leaf_coordinates[leaf]
    return np.sort(indices[np.argsort(bounds.compute_half_norms(differences), kind="stable")[:max_count]])


def compute_bounding_region(transform: VectorTransform, shard: Shard) -> BoundingRegion:
    if not shard.is_clustered:  # its points may lie anywhere
        offsets = np.array([_UNBOUNDED_OFFSET], np.float32)
        return BoundingRegion(_UNBOUNDED_RADIUS, np.array([shard.leaf], np.int32), offsets)
    leaf_count, dimensions = transform.centres.shape
    max_count = min(3 << dimensions, _MAX_HALFSPACES)  # in few dimensions, few leaves are adjacent
    leaves = np.union1d(find_nearest_leaves(transform, shard.leaf, np.arange(leaf_count), max_count), shard.leaf)
    centres = transform.get_relative_centres(shard.leaf, leaves)
    radius, offsets = bounds.compute_region(shard.coordinates, centres, int(np.searchsorted(leaves, shard.leaf)))
    return BoundingRegion(radius, leaves.astype(np.int32), offsets)


def _bisect_recursively(coordinates: Array, row_counts: Array, max_rows: int) -> Array:
    """Return each item's part, after bisecting along principal directions until parts have about `max_rows`."""
    labels = np.zeros(len(row_counts), np.int64)
    next_label = 0
    pending = [np.arange(len(row_counts))]
    while pending:
        items = pending.pop()
        part_count = min(-(-int(row_counts[items].sum()) // max_rows), len(items))
        if part_count <= 1:
            labels[items] = next_label
            next_label += 1
            continue
        centred = coordinates[items] - coordinates[items].mean(axis=0)
        direction = centred[bounds.compute_half_norms(centred).argmax()]
        for _ in range(_POWER_ITERATIONS):
            direction = centred.T @ (centred @ direction)
            direction /= np.abs(direction).max() or 1.0
        items = items[np.argsort(centred @ direction, kind="stable")]
        cumulative_rows = np.cumsum(row_counts[items])
        split = np.searchsorted(cumulative_rows, cumulative_rows[-1] * (part_count // 2) / part_count)
        split = np.clip(split, 1, len(items) - 1)
        pending += [items[split:], items[:split]]
    return labels


def assign_shard_groups(
    transform: VectorTransform, tree: PartitionTree, leaves: Array, row_counts: Array, max_rows: int
) -> Array:
    """Return each shard's group, of about `max_rows` rows at most.

    The shards of a subtree stay together if they fit: a boundary between nodes is flat, so fewer queries cross it.
    """
    subtrees = tree.find_subtrees(leaves, row_counts, max_rows)
    _, units = np.unique(np.where(subtrees < 0, -1 - np.arange(len(leaves)), subtrees), return_inverse=True)
    unit_rows = np.bincount(units, row_counts)
    weighted_sums = np.zeros((units.max() + 1, transform.width))
    np.add.at(weighted_sums, units, transform.leaf_coordinates[leaves] * row_counts[:, None])
    unit_centres = weighted_sums / np.maximum(unit_rows, 1)[:, None]
    return np.asarray(_bisect_recursively(unit_centres, unit_rows, max_rows)[units])


@dataclass(frozen=True)
class ShardBounds:
    """The first three arrays are indexed by shard ID. The last two are a sparse (shard, leaf) matrix."""

    leaves: Array
    shard_groups: Array  # a shard group is a set of adjacent shards that fits in one worker's cache
    radii: Array
    halfspace_keys: Array  # shard_id * 2 ** 32 + leaf, ascending
    halfspace_offsets: Array

    @classmethod
    def from_regions(cls, leaves: Array, shard_groups: Array, regions: list[BoundingRegion]) -> ShardBounds:
        keys = [(shard_id << _LEAF_BITS) + region.leaves.astype(np.int64) for shard_id, region in enumerate(regions)]
        offsets = [region.halfspace_offsets for region in regions]
        radii = np.array([region.radius for region in regions])
        return cls(leaves, shard_groups, radii, np.concatenate(keys), np.concatenate(offsets))

    def __len__(self) -> int:
        return len(self.leaves)

    def get_region(self, shard_id: int) -> BoundingRegion:
        start, stop = np.searchsorted(self.halfspace_keys, [shard_id << _LEAF_BITS, (shard_id + 1) << _LEAF_BITS])
        leaves = self.halfspace_keys[start:stop].astype(np.int32)
        return BoundingRegion(float(self.radii[shard_id]), leaves, self.halfspace_offsets[start:stop])

    def find_shard_group(self, transform: VectorTransform, leaf: int) -> int:
        """Return the group of the shard that is nearest to `leaf`."""
        if not self.shard_groups.any():
            return 0
        nearest = find_nearest_leaves(transform, leaf, self.leaves, 1)
        return int(self.shard_groups[nearest[0]]) if len(nearest) else 0

    def build_regions(self, transform: VectorTransform, shard_ids: Array, pivot_shard_ids: Array) -> bounds.Regions:
        """Return the regions of `shard_ids`, with half-spaces towards the centres of `pivot_shard_ids`."""
        keys = (shard_ids[:, None] << _LEAF_BITS) + self.leaves[pivot_shard_ids]
        indices = np.minimum(np.searchsorted(self.halfspace_keys, keys), len(self.halfspace_keys) - 1)
        offsets = np.where(self.halfspace_keys[indices] == keys, self.halfspace_offsets[indices], _UNBOUNDED_OFFSET)
        centres = transform.leaf_coordinates[self.leaves[shard_ids]]
        pivots = transform.leaf_coordinates[self.leaves[pivot_shard_ids]]
        return bounds.create_regions(
            centres - pivots[0], pivots - pivots[0], radii=self.radii[shard_ids], halfspace_offsets=offsets
        )
