"""The choices that need a sample of the rows: the method, the partition tree and the principal axes."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from netjoin.common.arrow_arrays import Array
from netjoin.job.geometry import Geometry
from netjoin.job.random_streams import RandomStream, create_rng
from netjoin.planning import cost_model
from netjoin.planning.plan import Plan
from netjoin.stages.plan.sizing import Sizer
from netjoin_workers.geometry import pca
from netjoin_workers.geometry.statistics import (
    compute_sample_statistics,
    estimate_doubling_dimension,
    estimate_intrinsic_dimension,
    estimate_match_fraction,
)
from netjoin_workers.geometry.transform import Embedding, VectorTransform
from netjoin_workers.methods import select_method
from netjoin_workers.methods.base import Workload
from netjoin_workers.partitioners import PARTITIONERS
from netjoin_workers.partitioners.tree import PartitionTree, build_partition_tree
from netjoin_workers.spaces.base import Side, Space
from netjoin_workers.spaces.points import Points

SMALL_SAMPLE_ROWS = 256
"""Enough to choose a method, where no partition tree is fitted."""

_MIN_TREE_SAMPLE_ROWS = 2560
_SAMPLE_ROWS_PER_LEAF = 200  # more rows give more even leaves
_MIN_SIDE_SAMPLE_ROWS = 64
_SAMPLE_VALUE_BYTES = 24  # a value, its embedding and their copies
_SAMPLE_ROW_OVERHEAD_BYTES = 400  # to draw a row without replacement, NumPy may permute up to 50 int64 indices
_DIMENSION_SAMPLE_ROWS = 1024  # the estimate of the intrinsic dimension is quadratic in them
_MIN_PCA_SAMPLE_ROWS = 32
# The sample on which the projection's loss is measured.
_LOSS_LEFT_ROWS = 128
_LOSS_RIGHT_ROWS = 512
_MAX_SEARCH_RADIUS = 1e18  # its square is finite in float32


class PlanningSample(NamedTuple):
    """The sampled rows of each side, and the embedding fitted to them. A self-join has only "right"."""

    embedding: Embedding
    points: dict[Side, Points]


class _Residuals(NamedTuple):
    """Sample rows minus the centres of their leaves."""

    leaf_sample: Array  # from a few leaves, so that it has near pairs
    leaves: Array  # of `leaf_sample`
    global_sample: Array | None  # from all leaves. None: `leaf_sample` is the start of the uniform sample

    @classmethod
    def compute(cls, embedded: Array, leaves: Array, centres: Array) -> Self:
        def subtract_centres(indices: Array) -> Array:
            return np.asarray(embedded[indices] - centres[leaves[indices]], np.float32)

        indices = pca.select_leaf_sample(leaves)
        global_indices = np.delete(np.arange(len(leaves)), indices[-pca.HELD_OUT_ROWS :])[: pca.SAMPLE_ROWS]
        global_sample = subtract_centres(global_indices) if indices[-1] >= len(indices) else None
        return cls(subtract_centres(indices), leaves[indices], global_sample)


class Planner(Sizer):
    """Computes a job's plan and geometry from a sample."""

    def choose_method(
        self,
        space: Space,
        dimensions: int,
        intrinsic_dimension: float,
        samples: Mapping[Side, Points] | None = None,
        fit_method: bool = True,
    ) -> None:
        """Set `method`, unless the index or the options give one. `fit_method` also fills in its open options."""
        options, inputs = self.request.options, self.inputs
        workload = Workload(
            space,
            options.mode,
            inputs.left_rows,
            inputs.right_rows,
            options.k,
            dimensions,
            intrinsic_dimension,
            self.request.predicates,
            self.has_small_side,
            {side: points.vectors for side, points in (samples or {}).items()},
        )
        if options.method:
            self.reasons["method"] = "`method` was given"
        elif self.method:
            self.reasons["method"] = "the index was built for it"
        else:
            self.reasons["method"] = (
                f"the fastest estimated for {space.name} in {dimensions:,} dimensions, "
                f"at intrinsic dimension {intrinsic_dimension:.1f}"
            )
        method = self.method or options.method or select_method(workload)
        self.method = method.fit(workload) if fit_method else method

    def choose_method_for_sample(self, sample: PlanningSample, fit_method: bool = True) -> None:
        vectors = sample.points["right"].vectors.take(slice(_DIMENSION_SAMPLE_ROWS))
        embedded = sample.embedding.embed_absolute(vectors, "right")
        intrinsic_dimension = estimate_intrinsic_dimension(embedded)
        self.choose_method(sample.embedding.space, embedded.shape[1], intrinsic_dimension, sample.points, fit_method)

    def fit_space(self, sample: Points, max_norm: float) -> Space:
        """Fit the space without the job's seed, so that a join can fit it exactly as its index did."""
        return self.request.options.space.fit(sample.vectors, max_norm, np.random.default_rng(0))

    def draw_side(self, side: Side, row_count: int) -> Points:
        side_rows = self.inputs.left_rows if side == "left" else self.inputs.right_rows
        return self.inputs.draw_sample(side, max(row_count, min(side_rows, _MIN_SIDE_SAMPLE_ROWS)))

    def draw_sample(self, fit_method: bool = True) -> PlanningSample:
        """Sample both sides in proportion to their rows, fit the embedding, and choose the method."""
        request, stored_rows = self.request, self.stored_rows
        row_count = max(_MIN_TREE_SAMPLE_ROWS, int(_SAMPLE_ROWS_PER_LEAF * stored_rows / self.leaf_rows))
        if self.has_small_side:
            row_count = SMALL_SAMPLE_ROWS
        row_bytes = _SAMPLE_VALUE_BYTES * request.dimensions + _SAMPLE_ROW_OVERHEAD_BYTES
        row_count = min(row_count, stored_rows, max(self.resources.sample_bytes // row_bytes, SMALL_SAMPLE_ROWS))
        left_row_count = 0 if request.has_identical_sides else row_count * self.inputs.left_rows // stored_rows
        points: dict[Side, Points] = {"right": self.draw_side("right", row_count - left_row_count)}
        if not request.has_identical_sides:
            points["left"] = self.draw_side("left", left_row_count)
        space = self.fit_space(points["right"], self.inputs.max_right_norm)
        sample = PlanningSample(Embedding.fit(space, points["right"].vectors), points)
        self.choose_method_for_sample(sample, fit_method)
        return sample

    def estimate_match_fraction(self, sample: PlanningSample) -> float:
        """Return the fraction of all pairs that lie within the radius."""
        options, left = self.request.options, sample.points.get("left")
        if options.radius is None:
            return 1.0
        left_vectors, right_vectors = left.vectors if left else None, sample.points["right"].vectors
        space = sample.embedding.space
        return estimate_match_fraction(space, left_vectors, right_vectors, options.radius, not options.dedup)

    def plan_from_sample(self, sample: PlanningSample) -> tuple[Plan, Geometry]:
        """Fit the partition tree and the principal axes to `sample`, and size the job."""
        embedding, points = sample
        predicates = self.request.predicates
        rng = create_rng(self.request.options.seed, RandomStream.GEOMETRY)
        embedded = np.concatenate([embedding.embed_absolute(rows.vectors, side) for side, rows in points.items()])
        groups = np.concatenate([predicates.hash_groups(rows.keys) for rows in points.values()])
        if len(points) > 1:
            order = rng.permutation(len(embedded))
            embedded, groups = embedded[order], groups[order]
        tree, leaves = build_partition_tree(
            embedded,
            groups if predicates.group_key_count else None,
            self.stored_rows / len(embedded),
            self.leaf_rows,
            PARTITIONERS[self.partitioner],
            rng,
            uses_codes=self.traits.needs_cells,
        )
        centres, dimensions = tree.origins[tree.leaves], embedded.shape[1]
        residuals = _Residuals.compute(embedded, leaves, centres)
        projection, self.reasons["axes"] = self._choose_projection(sample, tree, len(embedded), residuals, rng)
        projection = projection or pca.create_identity_projection(dimensions)
        transform = VectorTransform(embedding, predicates, centres, tree.group_labels[tree.leaves], *projection)
        doubling_dimension = estimate_doubling_dimension(embedding.space, points["right"].vectors)
        skew = float(np.bincount(leaves).max() / len(leaves) * len(centres))
        statistics = compute_sample_statistics(residuals.leaf_sample, residuals.leaves)
        statistics = statistics._replace(doubling_dimension=doubling_dimension, skew=skew)
        match_fraction = self.estimate_match_fraction(sample)
        plan = self.create_plan(len(centres), dimensions, transform.width, statistics, match_fraction)
        return plan, Geometry(transform, tree)

    def _choose_projection(
        self,
        sample: PlanningSample,
        tree: PartitionTree,
        row_count: int,
        residuals: _Residuals,
        rng: np.random.Generator,
    ) -> tuple[pca.Projection | None, str]:
        """Return the projection on principal axes, or None to keep the input's axes, and the reason."""
        if self.has_small_side:
            return None, "no PCA: one side is small"
        if not self.traits.needs_axes:
            return None, "no PCA: the method uses the input's axes"
        if row_count < _MIN_PCA_SAMPLE_ROWS or not tree.large_groups.size:
            return None, "no PCA: there are too few rows, or too few in each group"
        if not (self.has_explicit_layout or cost_model.is_pca_worthwhile(self.request)):
            return None, "no PCA: rotating the rows would cost more than early exit saves"
        embedding, right = sample.embedding, sample.points["right"].vectors
        left = right.take(slice(None, -_LOSS_LEFT_ROWS - 1, -1))
        if "left" in sample.points:
            left = sample.points["left"].vectors
        bounds = np.full(len(left.norms), self.request.options.max_distance)
        search_radii = embedding.space.compute_search_radius(bounds, left.norms)
        search_radius = min(float(np.median(search_radii)) * embedding.prescale, _MAX_SEARCH_RADIUS)
        rerank_nanoseconds = cost_model.estimate_rerank_nanoseconds(self.request)
        projection = pca.fit_projection(
            residuals.leaf_sample, residuals.leaves, rerank_nanoseconds, search_radius, rng, residuals.global_sample
        )
        if not (self.request.has_identical_sides and embedding.space.is_symmetric):
            left_embedded = embedding.embed_absolute(left.take(slice(_LOSS_LEFT_ROWS)), "left")
            right_embedded = embedding.embed_absolute(right.take(slice(_LOSS_RIGHT_ROWS)), "right")
            if pca.is_too_lossy(projection.axes, left_embedded, right_embedded, search_radius):
                return None, "no PCA: the axes lose too much of the distances between the two sides"
        return projection, "PCA: the scan can exit early on the leading axes"
