"""The inputs and options of each case of the features suite. Options are valid in both Python and the command."""

from dataclasses import dataclass, field, replace
from typing import Any

import numba
import numpy as np

from benchmarks.datasets import tables
from benchmarks.datasets.tables import TableGenerator, create_shape_generator, create_vector_generator

INTERFACES = "python", "command", "cluster"


@dataclass(frozen=True)
class Shape:
    """The name of a shape class of netjoin, and the columns for its arguments."""

    class_name: str
    columns: dict[str, str | list[str]]

    def to_flag_value(self) -> str:
        arguments = (
            f"{role}={names if isinstance(names, str) else '[' + ', '.join(names) + ']'}"
            for role, names in self.columns.items()
        )
        return f"{self.class_name.lower()}({', '.join(arguments)})"


@dataclass(frozen=True)
class Feature:
    """`row_count` is the size of each input in the smaller job."""

    generate_table: TableGenerator
    row_count: int
    options: dict[str, Any] = field(default_factory=dict)
    operation: str = "join"
    input_count: int = 2
    right_shape: Shape | None = None
    file_format: str = "parquet"
    interfaces: tuple[str, ...] = INTERFACES

    def with_options(self, **options: Any) -> Feature:
        return replace(self, options=self.options | options)


@numba.njit
def compute_torus_distance(left, right):
    total = 0.0
    for axis in range(len(left)):
        difference = abs(left[axis] - right[axis]) % 4
        total += min(difference, 4 - difference)
    return total


def define_join(generate_table: TableGenerator, row_count: int, **options: Any) -> Feature:
    return Feature(generate_table, row_count, {"on": "x", "k": 10} | options)


def define_shape_join(generate_table: TableGenerator, row_count: int, shape: Shape, **options: Any) -> Feature:
    return Feature(generate_table, row_count, {"on": "x", "k": 3} | options, right_shape=shape)


def define_dedup(generate_table: TableGenerator, row_count: int, **options: Any) -> Feature:
    return Feature(generate_table, row_count, {"on": "x"} | options, "dedup", input_count=1)


PRODUCTS = tables.generate_products
VECTORS_96D = create_vector_generator(96, 14)
VECTORS_16D = create_vector_generator(16, 5)
VECTORS_2D = create_vector_generator(2, 2)
RANKINGS = create_vector_generator(24, 4, np.argsort)
LINES = Shape("Lines", {"point": "x", "direction": "along"})
PLAIN = define_join(PRODUCTS, 6000)
APPROXIMATE = define_join(PRODUCTS, 12_000, recall=0.95)
HAVERSINE = define_join(tables.generate_coordinates, 30_000, on=["lat", "lon"], metric="haversine")

MODES = {
    "exact": PLAIN,
    "exact, self-join": replace(PLAIN, input_count=1),
    "eps=0.2": PLAIN.with_options(eps=0.2),
    "recall=0.95": APPROXIMATE,
    "recall=0.95, self-join": replace(APPROXIMATE, input_count=1),
    "radius": define_join(VECTORS_96D, 6000, k=None, radius=1.5),
    "k=500": define_join(VECTORS_96D, 800, k=500),
    "memory_limit=600MB": PLAIN.with_options(memory_limit="600MB"),
}
JOIN_TYPES = {
    "by": PLAIN.with_options(by="shop"),
    "where !=": PLAIN.with_options(where="label != label"),
    "where <": PLAIN.with_options(where="price < price"),
    "filters": PLAIN.with_options(filters={"left": ["price > 20"], "right": ["label != 0"]}),
    "columns": PLAIN.with_options(columns=["title", "shop", "price"]),
    **{f"how={how}": PLAIN.with_options(how=how, radius=2.0) for how in ("left", "semi", "anti")},
    "how=mutual": PLAIN.with_options(how="mutual"),
    "dedup": define_dedup(PRODUCTS, 12_000, radius=0.1),
    "dedup, connected, keep": define_dedup(PRODUCTS, 12_000, radius=0.1, groups="connected", keep=("longest", "title")),
    "dedup, recall=0.99": define_dedup(PRODUCTS, 12_000, metric="cosine", radius=0.001, recall=0.99),
    "dedup, levenshtein": define_dedup(tables.generate_strings, 6000, metric="levenshtein", radius=2),
}
METRICS = {
    "euclidean, 2 dimensions": define_join(VECTORS_2D, 40_000),
    **{name: define_join(VECTORS_96D, 5000, metric=name) for name in ("cosine", "dot")},
    **{name: define_join(VECTORS_16D, 5000, metric=name) for name in ("manhattan", "chebyshev")},
    "minkowski(p=3)": define_join(VECTORS_16D, 2000, metric="minkowski(p=3)"),
    "haversine": HAVERSINE,
    "time": define_join(tables.generate_timestamps, 40_000),
    "levenshtein": define_join(tables.generate_strings, 3000, metric="levenshtein"),
    "hamming": define_join(tables.generate_hashes, 5000, metric="hamming"),
    "jaccard": define_join(tables.generate_sets, 2000, metric="jaccard"),
    **{f"sparse {name}": define_join(tables.generate_sparse_vectors, 2000, metric=name) for name in ("cosine", "dot")},
    "ulam": define_join(RANKINGS, 400, metric="ulam"),
    "earthmover": define_join(create_vector_generator(32, 5, np.exp), 2000, metric="earthmover"),
    "poincare": define_join(create_vector_generator(4, 4, tables.map_to_unit_ball), 5000, metric="poincare"),
    "function": replace(
        define_join(create_vector_generator(4, 4), 5000, metric=compute_torus_distance),
        interfaces=("python", "cluster"),
    ),
}
SHAPES = {
    shape.class_name.lower(): define_shape_join(create_shape_generator(*dimensions), row_count, shape)
    for dimensions, row_count, shape in (
        ((16, 5), 2000, LINES),
        ((2, 2), 20_000, Shape("Segments", {"start": "x", "end": "end"})),
        ((16, 5), 1500, Shape("Flats", {"point": "x", "basis": ["along", "across"]})),
        ((3, 3), 15_000, Shape("Balls", {"center": "x", "radius": "size"})),
    )
}
OPERATIONS = {
    "CSV input": replace(HAVERSINE.with_options(k=1), file_format="csv"),
    "index build": Feature(PRODUCTS, 30_000, {"on": "x", "columns": ["title", "price"]}, "index build", input_count=1),
    "index add": Feature(PRODUCTS, 15_000, {"on": "x"}, "index add"),
    "index join": replace(PLAIN, operation="index join"),
    **{
        operation: replace(feature, operation=operation, interfaces=("python", "command"))
        for operation, feature in (
            ("plan", define_join(PRODUCTS, 30_000)),
            ("audit", PLAIN),
            ("report", define_join(VECTORS_2D, 40_000)),
        )
    },
}

# Each method runs on the type of input that it is designed for.
METHOD_INPUTS = {
    **dict.fromkeys(
        ("scan", "kdtree", "bbd", "rptree", "pcatree", "twomeans", "spill", "twonets"), define_join(VECTORS_16D, 5000)
    ),
    **dict.fromkeys(("vptree", "navnet", "covertree"), define_join(VECTORS_16D, 2000)),
    **dict.fromkeys(("direct", "allpairs"), define_join(VECTORS_16D, 1000)),
    **dict.fromkeys(("quadtree", "wspd"), define_join(VECTORS_2D, 8000)),
    **dict.fromkeys(("forest", "lsh", "dolphinn", "jl"), define_join(VECTORS_96D, 2000, recall=0.9)),
    "bourgain": define_join(VECTORS_96D, 800, recall=0.9),
    "ck": define_join(RANKINGS, 800, metric="ulam", recall=0.9),
    "minhash": define_join(tables.generate_sets, 400, metric="jaccard", recall=0.9),
    "modules": define_shape_join(create_shape_generator(8, 4), 100, LINES, k=1, eps=0.2),
}
METHODS = {
    f"{option}={name}": replace(feature.with_options(**{option: name}), interfaces=("python",))
    for option, features in (("method", METHOD_INPUTS), ("partition", {"lsh": PLAIN, "dolphinn": PLAIN}))
    for name, feature in features.items()
}

FEATURES = MODES | JOIN_TYPES | METRICS | SHAPES | OPERATIONS | METHODS
