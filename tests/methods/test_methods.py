"""Every registered method for vectors meets every guarantee, and runs its own search or reports its fallback."""

from dataclasses import fields
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netjoin
from netjoin_workers.methods import METHODS
from netjoin_workers.spaces.euclidean import Euclidean
from support import datasets, oracle
from support.comparisons import assert_tables_equal
from support.forcing import force_low_memory
from support.guarantees import assert_within_eps, compute_recall

METHOD_NAMES = [name for name in METHODS.class_paths if METHODS[name]().supports_space(Euclidean())]
BRUTE_FORCE_METHODS = ("allpairs", "direct")
EXACT_ONLY_METHODS = ("allpairs", "quadtree", "wspd")  # they have no cheaper search for a recall target
# The methods without an exact range search, and the method that runs one for them on two-dimensional rows.
RANGE_FALLBACKS = {"direct": "scan", "lsh": "scan", "dolphinn": "scan", "jl": "kdtree", "bourgain": "kdtree"}
SMALL_NODE_OPTIONS = {"leaf_rows": 3, "bucket_rows": 8, "cell_rows": 8}  # so that a hundred rows make a deep index
STRATEGIES = st.sampled_from(["defeatist", "descending", "priority"])
SHARD_ROWS = st.sampled_from([None, None, 40])
PLANE_ROW_COUNT = 3000

for_each_method = pytest.mark.parametrize("name", METHOD_NAMES)


def create_small_node_method(name, strategy):
    options = SMALL_NODE_OPTIONS | {"strategy": strategy}
    option_names = {field.name for field in fields(METHODS[name])}
    return METHODS[name](**{option: value for option, value in options.items() if option in option_names})


@st.composite
def draw_inputs(draw, generators=datasets.GENERATORS):
    """Return the left and right rows. The right is None for a self-join."""
    dimensions = draw(st.sampled_from([1, 2, 3, 8, 20]))
    seed = draw(st.integers(0, 2**16))
    shape = draw(st.sampled_from(generators))
    left = datasets.create_rows(shape, draw(st.sampled_from([120, 70, 2])), dimensions, seed)
    right_row_count = draw(st.sampled_from([0, 0, 150, 90, 3]))
    return left, datasets.create_rows(shape, right_row_count, dimensions, seed + 1) if right_row_count else None


def test_every_method_family_is_covered():
    assert {"scan", "kdtree", "forest", "vptree", "navnet", "quadtree", "lsh", "twonets", "wspd"} <= set(METHOD_NAMES)


@for_each_method
@settings(max_examples=14)
@given(
    inputs=draw_inputs(),
    k=st.integers(1, 12),
    eps=st.sampled_from([0, 0, 0.1, 2]),
    strategy=STRATEGIES,
    shard_rows=SHARD_ROWS,
    metric=st.sampled_from(["euclidean", "cosine"]),
)
def test_result_is_exact_or_within_eps(name, inputs, k, eps, strategy, shard_rows, metric):
    method = create_small_node_method(name, strategy)
    result = netjoin.join(*inputs, k=k, eps=eps, metric=metric, method=method, shard_rows=shard_rows)
    assert_within_eps(result, *inputs, k, metric, eps)


@for_each_method
@settings(max_examples=14)
@given(
    inputs=draw_inputs([datasets.generate_integer_grid]),
    k_and_radius=st.sampled_from([(1, None), (7, None), (None, 0), (None, 2), (4, 1)]),
    operator=st.sampled_from([None, "!=", ">", "<="]),
    is_grouped=st.booleans(),
    strategy=STRATEGIES,
    shard_rows=SHARD_ROWS,
)
def test_ties_duplicates_radii_and_predicates(name, inputs, k_and_radius, operator, is_grouped, strategy, shard_rows):
    """A coarse grid has many ties and duplicates, and its distances are exact."""
    k, radius = k_and_radius
    rng = np.random.default_rng(0)
    sides = [rows for rows in inputs if rows is not None]
    keys = [{"label": rows[:, 0].astype(int), "group": rng.integers(3, size=len(rows))} for rows in sides]
    tables = [pa.table({"vector": rows.tolist()} | columns) for rows, columns in zip(sides, keys, strict=True)]
    left, right = sides[0], sides[-1]
    is_eligible = ~np.eye(len(left), dtype=bool) if len(sides) == 1 else np.ones((len(left), len(right)), bool)
    if operator:
        comparison = {"!=": np.not_equal, ">": np.greater, "<=": np.less_equal}[operator]
        is_eligible &= comparison.outer(keys[0]["label"], keys[-1]["label"])
    if is_grouped:
        is_eligible &= np.equal.outer(keys[0]["group"], keys[-1]["group"])
    result = netjoin.join(
        *tables,
        k=k,
        radius=radius,
        where=operator and f"label {operator} label",
        by="group" if is_grouped else None,
        method=create_small_node_method(name, strategy),
        shard_rows=shard_rows,
    )
    actual_pairs = list(zip(*result.to_arrow().to_pydict().values(), strict=True))
    assert actual_pairs == oracle.find_pairs(oracle.compute_distance_matrix(left, right), is_eligible, k, radius)


@for_each_method
def test_output_on_disk_equals_the_scan(name):
    rows = datasets.create_rows(datasets.generate_duplicates, 300, 4)
    with force_low_memory():
        result = netjoin.join(rows, k=6, method=name, shard_rows=100)
    assert result.report["plan"]["store"] == "parquet"
    assert_tables_equal(result.to_arrow(), netjoin.join(rows, k=6, method="scan").to_arrow())


@for_each_method
def test_recall_target_is_met_by_an_approximate_search_if_the_method_has_one(name):
    """There are just enough queries for the job to tune its search parameters."""
    left, right = (
        datasets.create_rows(datasets.generate_gaussian, 7500, 12),
        datasets.create_rows(datasets.generate_gaussian, 2500, 12, seed=1),
    )
    result = netjoin.join(left, right, k=3, recall=0.8, method=name)
    recall = compute_recall(result, left, right, 3, query_rows=np.arange(0, 7500, 15))
    assert result.report["promise"]["ran_exactly"] == (recall == 1) == (name in EXACT_ONLY_METHODS)
    assert recall >= 0.8


@cache
def run_plane_join(name, **options):
    """Return the work counters of a self-join of two-dimensional rows."""
    return netjoin.join(
        datasets.create_rows(datasets.generate_gaussian, PLANE_ROW_COUNT, 2), method=name, **options
    ).report["work"]


def get_distance_counts(work):
    return work["distances_scored"], work["distances_measured"]


@pytest.mark.parametrize("options", [{"k": 3}, {"radius": 0.1}], ids=["knn", "range"])
@pytest.mark.parametrize("name", [name for name in METHOD_NAMES if name != "scan"])
def test_distance_count_is_that_of_the_reported_method(name, options):
    work = run_plane_join(name, **options)
    if "radius" in options and name in RANGE_FALLBACKS:
        assert work["methods"] == [RANGE_FALLBACKS[name]]
        return
    scored_count, exact_count = get_distance_counts(work)
    assert name in work["methods"]
    assert (scored_count, exact_count) != get_distance_counts(run_plane_join("scan", **options))
    assert scored_count >= 3 * PLANE_ROW_COUNT
    assert (scored_count + exact_count > PLANE_ROW_COUNT**2 / 3) == (name in BRUTE_FORCE_METHODS)


@pytest.mark.parametrize(
    ("name", "expected_methods"),
    [*((name, ["scan"]) for name in ("kdtree", "quadtree", "twonets", "lsh")), ("vptree", ["vptree"])],
)
def test_report_names_the_method_that_searches_small_groups(name, expected_methods):
    table = pa.table(
        {"vector": datasets.create_rows(datasets.generate_gaussian, 600, 2).tolist(), "group": np.arange(600) % 100}
    )
    assert netjoin.join(table, k=2, by="group", method=name).report["work"]["methods"] == expected_methods
