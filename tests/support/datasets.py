"""Synthetic datasets that are hard for pruning or quantisation.

Each generator returns float64 rows of shape (row_count, dimensions). Call one through `create_rows`.
"""

import numpy as np


def generate_gaussian(rng, row_count, dimensions):
    return rng.normal(size=(row_count, dimensions))


def generate_blobs(rng, row_count, dimensions):
    """Return clusters of low intrinsic dimension, as embeddings have. The centres do not depend on `rng`."""
    cluster_count = 30
    intrinsic_dimension = 10
    fixed_rng = np.random.default_rng(dimensions)
    centres = 2 * fixed_rng.normal(size=(cluster_count, intrinsic_dimension))
    projection = fixed_rng.normal(size=(intrinsic_dimension, dimensions))
    latent_rows = centres[rng.integers(cluster_count, size=row_count)] + generate_gaussian(
        rng, row_count, intrinsic_dimension
    )
    return latent_rows @ projection + 0.1 * generate_gaussian(rng, row_count, dimensions)


def generate_embeddings(rng, row_count, dimensions):
    """Return overlapping clusters, where bounds prune little but probing works. The centres do not depend on `rng`."""
    cluster_count = 400
    centres = np.random.default_rng(dimensions).normal(size=(cluster_count, dimensions))
    primary_centres = centres[rng.integers(cluster_count, size=row_count)]
    secondary_centres = centres[rng.integers(cluster_count, size=row_count)]
    return primary_centres + 0.5 * secondary_centres + 0.7 * generate_gaussian(rng, row_count, dimensions)


def generate_integer_grid(rng, row_count, dimensions):
    """Return small integers, which give exact arithmetic and many ties."""
    return rng.integers(1, 4, size=(row_count, dimensions)).astype(float)


def generate_decimal_grid(rng, row_count, dimensions):
    """Return multiples of 0.1, whose ties are broken by rounding."""
    return rng.integers(1, 12, size=(row_count, dimensions)) * 0.1


def generate_duplicates(rng, row_count, dimensions):
    """Return rows that each occur about four times."""
    distinct_count = row_count // 4 + 1
    distinct_rows = generate_gaussian(np.random.default_rng(dimensions), distinct_count, dimensions)
    return distinct_rows[rng.integers(distinct_count, size=row_count)]


def generate_distant_clusters(rng, row_count, dimensions):
    return generate_gaussian(rng, row_count, dimensions) + rng.choice([-1e5, 0, 1e5], size=(row_count, 1))


def generate_dominant_column(rng, row_count, dimensions):
    rows = generate_gaussian(rng, row_count, dimensions)
    rows[:, 0] = rng.integers(1, 6, size=row_count) * 1e6
    return rows


def generate_sentinel_value(rng, row_count, dimensions):
    """Return Gaussian rows with a single -9999, a common sentinel for a missing value."""
    rows = generate_gaussian(rng, row_count, dimensions)
    rows[rng.integers(row_count), 0] = -9999
    return rows


def generate_outliers(rng, row_count, dimensions):
    rows = generate_gaussian(rng, row_count, dimensions)
    rows[rng.integers(row_count, size=5)] *= 10.0 ** rng.integers(2, 20, size=(5, 1))
    return rows


def generate_heavy_tails(rng, row_count, dimensions):
    return generate_gaussian(rng, row_count, dimensions) * np.exp(2 * rng.normal(size=(row_count, 1)))


def generate_one_hot(rng, row_count, dimensions):
    return np.eye(dimensions)[rng.integers(dimensions, size=row_count)] * rng.uniform(0.5, 2, size=(row_count, 1))


def generate_tiny_values(rng, row_count, dimensions):
    """Return values whose squares underflow in float32."""
    return generate_gaussian(rng, row_count, dimensions) * 1e-23


def generate_huge_values(rng, row_count, dimensions):
    """Return values whose squares overflow in float32."""
    return generate_gaussian(rng, row_count, dimensions) * 1e20


def generate_shifted_gaussian(rng, row_count, dimensions):
    return 0.3 * generate_gaussian(rng, row_count, dimensions) + 7


GENERATORS = [
    generate_gaussian,
    generate_blobs,
    generate_integer_grid,
    generate_decimal_grid,
    generate_duplicates,
    generate_distant_clusters,
    generate_dominant_column,
    generate_sentinel_value,
    generate_outliers,
    generate_heavy_tails,
    generate_one_hot,
    generate_tiny_values,
    generate_huge_values,
    generate_shifted_gaussian,
]


def create_rows(generator, row_count, dimensions, seed=0, dtype=np.float32):
    """Return the rows of `generator` for `seed`, cast to `dtype`."""
    return generator(np.random.default_rng(seed), row_count, dimensions).astype(dtype)
