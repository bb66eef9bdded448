"""The lemma of each module, and the search that combines them."""

import numpy as np
import pytest

import netjoin
from netjoin_workers.methods.line_reductions import create_line_set, modules, search
from support.comparisons import assert_at_most, assert_tables_equal
from support.geometry import compute_all_distances, generate_shapes, to_shape_input

EPS = 0.1


def evaluate_lines(points, directions, queries, line_indices):
    """Return each query's distance to its line, whether that is within 1 + EPS of the nearest, and the nearest line."""
    table = compute_all_distances("lines", queries, points, directions)[0]
    distances = table[np.arange(len(queries)), line_indices]
    return distances, distances <= (1 + EPS) * table.min(axis=1), table.argmin(axis=1)


def test_net_module_returns_line_within_eps_or_min_distance():
    rng = np.random.default_rng(0)
    min_distance = 0.1
    points, directions = generate_shapes("lines", 300, 3, rng)
    queries = rng.uniform(-1.5, 1.5, (600, 3))
    line_indices = modules.search_net(create_line_set(points, directions), np.zeros(3), 4.0, min_distance, queries, EPS)
    distances, is_within_eps, _ = evaluate_lines(points, directions, queries, line_indices)
    assert_at_most(np.where(is_within_eps, 0, distances), min_distance)
    assert not is_within_eps.all() and (distances > min_distance).any(), "the data covers only one case of the lemma"


def test_unbounded_module_returns_line_within_eps_or_delta_close_to_nearest():
    rng = np.random.default_rng(1)
    delta = 0.02
    sphere_radius = modules.compute_far_radius(1, delta, EPS)
    # Bundles of nearly parallel lines, and half of the queries so near to one that directions cannot distinguish them.
    points = rng.uniform(-0.5, 0.5, (400, 3))
    bundles = rng.normal(size=(40, 3))
    lines = create_line_set(points, bundles.repeat(10, axis=0) + rng.normal(size=(400, 3)) / sphere_radius)
    query_directions = np.concatenate([lines.units, create_line_set(points, rng.normal(size=(400, 3))).units])
    queries = query_directions * sphere_radius * rng.uniform(1.01, 9, (800, 1)) * rng.choice(
        [-1, 1], (800, 1)
    ) + rng.normal(size=(800, 3))
    line_indices = modules.search_unbounded(lines, np.zeros(3), sphere_radius, queries, EPS)
    _, is_within_eps, nearest = evaluate_lines(*lines, queries, line_indices)
    is_delta_close = np.linalg.norm(np.cross(lines.units[line_indices], lines.units[nearest]), axis=1) <= delta
    np.testing.assert_array_equal(is_within_eps | is_delta_close, True)
    assert not is_within_eps.all() and np.mean(is_within_eps[400:]) > 0.99


def test_parallel_module_returns_line_within_eps_or_min_distance():
    rng = np.random.default_rng(2)
    delta = 0.15
    min_distance = 1.0
    normal = np.array([0.0, 0, 1])
    points = np.column_stack([rng.normal(size=(3000, 2)), np.zeros(3000)])
    directions = np.column_stack([rng.uniform(-delta, delta, (3000, 2)) / 2**0.5, np.ones(3000)])
    depths = rng.uniform(-1, 1, 600) * modules.compute_slab_depth(min_distance, delta, EPS)
    queries = np.column_stack([rng.normal(size=(600, 2)) * 2.5, depths])
    line_indices = modules.search_parallel(
        create_line_set(points + 7 * directions, directions), np.zeros(3), normal, queries, EPS
    )
    distances, is_within_eps, _ = evaluate_lines(points, directions, queries, line_indices)
    assert_at_most(np.where(is_within_eps, 0, distances), min_distance)
    assert not is_within_eps.all() and (distances > min_distance).any(), "the data covers only one case of the lemma"


@pytest.mark.parametrize("arrangement", ["scattered", "concurrent", "parallel"])
def test_search_without_cones_is_within_eps(arrangement):
    rng = np.random.default_rng(3)
    points, directions = generate_shapes("lines", 500, 4, rng)
    queries = rng.normal(size=(60, 4))
    points *= 1e-5 if arrangement == "concurrent" else 1
    directions = 1 + directions * 1e-4 if arrangement == "parallel" else directions
    line_indices = search.find_nearest_lines(create_line_set(points, directions), queries, EPS, rng)
    distances = evaluate_lines(points, directions, queries, line_indices)[0]
    assert_at_most(distances, (1 + EPS) * compute_all_distances("lines", queries, points, directions)[0].min(axis=1))


def test_modules_keep_eps_for_20_000_lines_in_16_dimensions():
    rng = np.random.default_rng(4)
    lines = generate_shapes("lines", 20_000, 16, rng)
    queries = rng.normal(size=(16, 16))
    distances = (
        netjoin.join(queries, to_shape_input("lines", *lines), k=2, eps=0.5, method="modules").to_arrays().distances
    )
    assert_at_most(distances, 1.5 * np.sort(compute_all_distances("lines", queries, *lines)[0], axis=1)[:, :2])


def test_exact_output_matches_default_method():
    rng = np.random.default_rng(5)
    points, directions, queries = rng.integers(1, 6, (3, 80, 3))
    lines = to_shape_input("lines", points, directions)
    actual, expected = (netjoin.join(queries, lines, k=3, method=method).to_arrow() for method in ("modules", "auto"))
    assert_tables_equal(actual, expected)


def test_unsupported_joins_raise():
    rng = np.random.default_rng(6)
    lines, balls = (
        to_shape_input(shape_type, *generate_shapes(shape_type, 9, 2, rng)) for shape_type in ("lines", "balls")
    )
    for sides, message in (
        ((lines, np.ones((3, 2))), "lines on the left"),
        ((np.ones((3, 2)), balls), "cannot search"),
        ((np.ones((100_001, 2)), lines), "100,000 rows"),
    ):
        with pytest.raises(netjoin.NetjoinError, match=message):
            netjoin.join(*sides, method="modules")
