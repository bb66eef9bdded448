"""Seeded tables of each column type, for the features suite. Cluster, word and term frequencies follow Zipf's law."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

from benchmarks.datasets.parquet import to_binary_column, to_vector_column
from benchmarks.datasets.synthetic import draw_zipf

type TableGenerator = Callable[[Generator, int], pa.Table]


def draw_points(rng: Generator, row_count: int, dimensions: int, intrinsic_dimensions: int) -> np.ndarray:
    """Overlapping clusters of different widths, embedded nonlinearly in `dimensions` dimensions."""
    labels = draw_zipf(rng, 200, row_count)
    widths = rng.uniform(0.2, 0.8, (200, 1))[labels]
    centres = rng.normal(size=(200, intrinsic_dimensions))[labels]
    points = centres + widths * rng.normal(size=centres.shape)
    if dimensions > intrinsic_dimensions:
        projection = rng.normal(0, intrinsic_dimensions**-0.5, (intrinsic_dimensions, dimensions))
        points = np.sin(points @ projection + rng.random(dimensions))
    return points.astype(np.float32)


def to_list_column(lengths: np.ndarray, values: np.ndarray | pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), values)


def map_to_unit_ball(points: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(points, axis=1, keepdims=True)
    return points * np.tanh(norms / 2) / norms


def create_vector_generator(
    dimensions: int, intrinsic_dimensions: int, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> TableGenerator:
    def generate(rng: Generator, row_count: int) -> pa.Table:
        points = draw_points(rng, row_count, dimensions, intrinsic_dimensions)
        return pa.table({"x": to_vector_column(transform(points))})

    return generate


def create_shape_generator(dimensions: int, intrinsic_dimensions: int) -> TableGenerator:
    """Points, with the additional columns that define lines, segments, flats or balls."""

    def generate(rng: Generator, row_count: int) -> pa.Table:
        points, along, across = (draw_points(rng, row_count, dimensions, intrinsic_dimensions) for _ in range(3))
        spacing = row_count ** (-1 / intrinsic_dimensions)
        matrices = {"x": points, "end": points + np.float32(spacing) * along, "along": along, "across": across}
        columns = {name: to_vector_column(matrix) for name, matrix in matrices.items()}
        return pa.table(columns | {"size": spacing * rng.lognormal(0, 0.5, row_count)})

    return generate


def generate_products(rng: Generator, row_count: int) -> pa.Table:
    """Embeddings, with columns to group by, compare, filter and carry. A fifth of the rows are near duplicates."""
    embeddings, copies = draw_points(rng, row_count, 96, 14), rng.permutation(row_count)[: row_count // 5]
    embeddings[copies] = embeddings[draw_zipf(rng, row_count, len(copies))] + rng.normal(0, 0.005, (len(copies), 96))
    return pa.table(
        {
            "x": to_vector_column(embeddings),
            "shop": np.char.add("shop ", draw_zipf(rng, row_count // 20, row_count).astype(str)),
            "label": draw_zipf(rng, 10, row_count),
            "price": rng.lognormal(3, 1, row_count),
            "title": generate_strings(rng, row_count, mean_word_count=6)["x"],
        }
    )


def generate_coordinates(rng: Generator, row_count: int) -> pa.Table:
    north, east = draw_points(rng, row_count, 2, 2).astype(np.float64).T
    return pa.table({"lat": 90 * np.tanh(north / 2), "lon": (east * 70 + 180) % 360 - 180})


def generate_timestamps(rng: Generator, row_count: int) -> pa.Table:
    microseconds = 1.7e15 + 1e13 * draw_points(rng, row_count, 1, 1)[:, 0].astype(float)
    return pa.table({"x": microseconds.astype("datetime64[us]")})


def generate_strings(rng: Generator, row_count: int, mean_word_count: int = 2) -> pa.Table:
    """Each word has four syllables."""
    syllables = rng.permutation([consonant + vowel for consonant in "bdfgklmnprstvzł" for vowel in "aeiouéy"])
    word_counts = 1 + rng.poisson(mean_word_count - 1, row_count)
    drawn = pa.array(syllables).take(draw_zipf(rng, len(syllables), 4 * word_counts.sum()))
    words = pc.binary_join(to_list_column(np.full(word_counts.sum(), 4), drawn), "")
    return pa.table({"x": pc.binary_join(to_list_column(word_counts, words), " ")})


def generate_hashes(rng: Generator, row_count: int) -> pa.Table:
    return pa.table({"x": to_binary_column(np.packbits(draw_points(rng, row_count, 128, 14) > 0.4, axis=1))})


def generate_sets(rng: Generator, row_count: int) -> pa.Table:
    """Half of a row's elements come from its topic, and half from a vocabulary that all rows share."""
    lengths = np.ceil(rng.lognormal(3, 0.6, row_count)).astype(np.int64)
    topics = np.repeat(rng.integers(row_count // 30, size=row_count), lengths) * (rng.random(lengths.sum()) < 0.5)
    return pa.table({"x": to_list_column(lengths, 50 * topics + draw_zipf(rng, 20_000, len(topics)))})


def generate_sparse_vectors(rng: Generator, row_count: int) -> pa.Table:
    indices = generate_sets(rng, row_count)["x"].combine_chunks()
    values = pa.ListArray.from_arrays(indices.offsets, np.log(2 + indices.values.to_numpy() % 20_000))
    return pa.table({"x": pa.StructArray.from_arrays([indices, values], ["indices", "values"])})
