"""The geometry of a job, and the per-process cache of the values that every task needs."""

from typing import NamedTuple

from netjoin.index_format.v2 import ShardFiles
from netjoin.storage import Store
from netjoin_workers.core.predicates import Predicates
from netjoin_workers.geometry.transform import Embedding, VectorTransform
from netjoin_workers.partitioners.tree import PartitionTree
from netjoin_workers.shards.shard_bounds import ShardBounds


class Geometry(NamedTuple):
    """The map from rows to coordinates, and the tree that assigns rows to leaves."""

    transform: VectorTransform
    tree: PartitionTree


def save_geometry(files: ShardFiles, geometry: Geometry) -> None:
    files.write_tree(geometry.tree)
    files.write_projection(geometry.transform)


def load_geometry(files: ShardFiles, embedding: Embedding, predicates: Predicates) -> Geometry:
    tree, projection = files.read_tree(), files.read_projection()
    transform = VectorTransform(
        embedding, predicates, tree.origins[tree.leaves], tree.group_labels[tree.leaves], *projection
    )
    _ = transform.leaf_coordinates  # computed now, so that the cache counts them
    return Geometry(transform, tree)


class PinnedCache(NamedTuple):
    """The values that a process loads once and keeps until the job ends."""

    store: Store
    label: str
    embedding: Embedding
    predicates: Predicates

    @property
    def geometry(self) -> Geometry:
        return self.store.get_or_load(
            f"{self.label}-geometry",
            lambda: load_geometry(ShardFiles(self.store, self.label), self.embedding, self.predicates),
        )

    @property
    def shard_bounds(self) -> ShardBounds:
        """Available once the partition stage has ended."""
        return self.store.get_or_load(
            f"{self.label}-shard-bounds", lambda: ShardFiles(self.store, self.label).read_shard_bounds()
        )
