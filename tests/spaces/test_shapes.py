"""Joins of points with lines, segments, flats and balls."""

import json
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import netjoin
from netjoin import Balls, Flats, Lines, Segments, cli
from support import oracle
from support.comparisons import assert_at_most, assert_tables_equal
from support.forcing import force_low_memory
from support.geometry import SHAPE_TYPES, compute_all_distances, generate_shapes, to_shape_input, to_vector_column

parametrize_side = pytest.mark.parametrize("shapes_on_left", [False, True], ids=["right", "left"])
parametrize_shape_type = pytest.mark.parametrize("shape_type", SHAPE_TYPES)


def join_shapes(points, shapes, shapes_on_left, **options):
    return netjoin.join(*((shapes, points) if shapes_on_left else (points, shapes)), **options)


def assert_pairs(result, table, positions, shapes_on_left, k=None, radius=None, eligible=None):
    """Assert that `result` holds the oracle's pairs for the distance `table`, with their `positions`."""
    eligible = np.ones(table.shape, bool) if eligible is None else eligible
    left_rows, right_rows, ranks, distances = zip(
        *oracle.find_pairs(*((table.T, eligible.T) if shapes_on_left else (table, eligible)), k, radius), strict=True
    )
    actual = result.to_arrow().drop_null().to_pydict()
    assert (actual["left_row"], actual["right_row"], actual["rank"]) == ([*left_rows], [*right_rows], [*ranks])
    np.testing.assert_allclose(actual["distance"], distances, rtol=1e-9, atol=1e-12)
    if positions is None:
        assert "position" not in actual
    else:
        expected = positions[right_rows, left_rows] if shapes_on_left else positions[left_rows, right_rows]
        np.testing.assert_allclose(np.reshape(actual["position"], expected.shape), expected, rtol=1e-7, atol=1e-9)


@parametrize_shape_type
@parametrize_side
@pytest.mark.parametrize("dimensions", [3, 12, 40])
def test_knn_and_range_joins_match_brute_force(shape_type, shapes_on_left, dimensions):
    rng = np.random.default_rng(dimensions)
    points = rng.normal(size=(150, dimensions))
    shapes = generate_shapes(shape_type, 210, dimensions, rng)
    table, positions = compute_all_distances(shape_type, points, *shapes)
    assert_pairs(
        join_shapes(points, to_shape_input(shape_type, *shapes), shapes_on_left, k=3, shard_rows=70),
        table,
        positions,
        shapes_on_left,
        k=3,
    )
    radius = float(np.quantile(table, 0.02)) * (1 + 1e-6)
    assert_pairs(
        join_shapes(points, to_shape_input(shape_type, *shapes), shapes_on_left, radius=radius),
        table,
        positions,
        shapes_on_left,
        radius=radius,
    )


@pytest.mark.parametrize("shape_type", ["lines", "segments", "balls"])
@parametrize_side
def test_bounds_prune_most_pairs_in_two_dimensions_without_false_negatives(shape_type, shapes_on_left):
    rng = np.random.default_rng(1)
    points = rng.normal(size=(20_000, 2))
    shapes = generate_shapes(shape_type, 20_000, 2, rng, size=0.01)
    result = join_shapes(points, to_shape_input(shape_type, *shapes), shapes_on_left, k=2)
    table = compute_all_distances(
        shape_type, *((points, *(item[:40] for item in shapes)) if shapes_on_left else (points[:40], *shapes))
    )[0]
    expected = np.sort(table.T if shapes_on_left else table, axis=1)[:, :2]
    np.testing.assert_allclose(result.to_arrays().distances[:40], expected, atol=1e-12)
    assert result.report["work"]["distances_scored"] < 0.2 * 20_000**2


@parametrize_shape_type
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_projection_on_principal_axes_has_no_false_negatives(shape_type, dtype):
    rng = np.random.default_rng(2)
    rows = (128 + rng.normal(size=(1600, 6)) @ rng.normal(0, 9, (6, 128)) + rng.normal(0, 2, (1600, 128))).astype(dtype)
    points, anchors, first_vectors, second_vectors = np.split(rows, 4)
    parameters = {"flats": np.stack([first_vectors, second_vectors], axis=1), "balls": first_vectors[:, 0] // 2}.get(
        shape_type, first_vectors
    )
    points = np.concatenate([points, second_vectors])
    anchors = np.concatenate([anchors, first_vectors])
    parameters = np.concatenate([parameters, parameters])
    shapes_on_left = dtype == np.int16
    result = join_shapes(points, to_shape_input(shape_type, anchors, parameters), shapes_on_left, k=2)
    table = compute_all_distances(
        shape_type, *((points, anchors[:30], parameters[:30]) if shapes_on_left else (points[:30], anchors, parameters))
    )[0]
    expected = np.sort(table.T if shapes_on_left else table, axis=1)[:, :2]
    np.testing.assert_allclose(result.to_arrays().distances[:30], expected, atol=1e-9)


@pytest.mark.parametrize(("shape_type", "shapes_on_left"), [*zip(SHAPE_TYPES, [False, True, True, False], strict=True)])
def test_groups_predicates_and_unmatched_rows_on_disk(shape_type, shapes_on_left):
    rng = np.random.default_rng(3)
    points = rng.normal(size=(70, 3))
    shapes = generate_shapes(shape_type, 70, 3, rng)
    point_groups, shape_groups = rng.integers(0, 20, (2, 70))
    point_times, shape_times = rng.integers(0, 3, (2, 70))
    sides = (
        pa.table({"v": to_vector_column(points), "g": point_groups, "t": point_times}),
        to_shape_input(shape_type, *shapes, g=shape_groups, t=shape_times),
    )
    with force_low_memory():
        result = join_shapes(*sides, shapes_on_left, k=2, radius=2.0, by="g", where="t != t", how="left", columns=["g"])
    eligible = (point_groups[:, None] == shape_groups) & (point_times[:, None] != shape_times)
    assert_pairs(result, *compute_all_distances(shape_type, points, *shapes), shapes_on_left, 2, 2.0, eligible)
    table = result.to_arrow()
    assert table["distance"].null_count > 0
    assert shape_type == "balls" or table["position"].is_null().equals(table["distance"].is_null())


def test_mutual_pairs():
    rng = np.random.default_rng(4)
    points = rng.normal(size=(90, 3))
    shapes = generate_shapes("segments", 70, 3, rng)
    table = compute_all_distances("segments", points, *shapes)[0]
    actual = netjoin.join(points, to_shape_input("segments", *shapes), how="mutual").to_arrow()
    mutual = [row for row, nearest in enumerate(table.argmin(axis=1)) if table[:, nearest].argmin() == row]
    assert actual["left_row"].to_pylist() == mutual


@parametrize_side
def test_eps_and_recall_meet_their_guarantees(shapes_on_left):
    rng = np.random.default_rng(5)
    points = rng.normal(size=(9000, 4))
    shapes = to_shape_input("lines", *generate_shapes("lines", 9000, 4, rng))
    exact, eps_distances, recall_distances = (
        join_shapes(points, shapes, shapes_on_left, k=3, **guarantee).to_arrays().distances
        for guarantee in ({}, {"eps": 1}, {"recall": 0.9})
    )
    assert_at_most(eps_distances, 2 * exact)
    assert (eps_distances > exact).any(), "eps=1 returned the exact result"
    assert np.mean(recall_distances <= exact[:, -1:]) >= 0.9


def test_traversal_resumes_when_pair_buffer_is_full():
    rng = np.random.default_rng(6)
    shapes = to_shape_input("lines", *generate_shapes("lines", 500, 2, rng))
    assert len(netjoin.join(rng.normal(size=(400, 2)), shapes, radius=99)) == 200_000


@parametrize_shape_type
@pytest.mark.parametrize("dimensions", [3, 12])
def test_outliers_and_extreme_scales(shape_type, dimensions):
    rng = np.random.default_rng(7)
    points = rng.normal(size=(90, dimensions))
    anchors, parameters = generate_shapes(shape_type, 120, dimensions, rng)
    shift = rng.choice([-1e5, 0, 1e5], (120, 1))
    shift[0] = 1e30
    points = points + shift[:90]
    anchors = anchors + shift
    parameters = parameters + shift if shape_type == "segments" else parameters
    expected = np.sort(compute_all_distances(shape_type, points[1:], anchors[1:], parameters[1:])[0], axis=1)[:, :2]
    for scale in (1, 2.0**300, 2.0**-300):
        actual = (
            netjoin.join(points * scale, to_shape_input(shape_type, anchors * scale, parameters * scale), k=2)
            .to_arrays()
            .distances
        )
        np.testing.assert_allclose(actual[1:] / scale, expected, atol=1e-8)


def join_one_pair(shape_type, point, anchor, parameters):
    actual = netjoin.join(
        np.array([point], float), to_shape_input(shape_type, np.array([anchor], float), np.array([parameters], float))
    )
    return actual.to_arrow().to_pylist()[0]


def compute_exact_squared_distance(point, anchor, basis):
    """Return the squared distance from `point` to a flat, in rational arithmetic."""
    offset, *basis = (np.array([*map(Fraction, row)]) for row in (point, *basis))
    offset = offset - [*map(Fraction, anchor)]
    while basis:
        first, *basis = basis
        offset, *basis = (row - first * (row @ first) / (first @ first) for row in (offset, *basis))
    return offset @ offset


@pytest.mark.parametrize(
    ("point", "anchor", "basis"),
    [
        ([0.3, 0.1 + 1e-9, 0], [-3e11, -1e11, 0], [[0.3, 0.1, 0]]),  # distant anchor
        ([1e3 / 3, 1e3 / 7, 1e3 / 11], [0, 0, 0], [[1 / 3, 1 / 7, 1 / 11]]),  # nearly touching
        ([5, 3, 1e-7], [0.1, 0.2, 0.3], [[1, 0.3, 0.7], [1, 0.3 + 1e-9, 0.7]]),  # nearly parallel vectors
        ([3e-200, 1e-200, 0], [0, 0, 0], [[1, 1, 0]]),
    ],
)
def test_distances_do_not_cancel(point, anchor, basis):
    actual = join_one_pair("flats", point, anchor, basis)["distance"]
    assert float(Fraction(actual) ** 2 / compute_exact_squared_distance(point, anchor, basis)) == pytest.approx(
        1, rel=1e-12
    )
    assert len(basis) > 1 or join_one_pair("lines", point, anchor, basis[0])["distance"] == actual


def test_segments_and_balls_do_not_cancel():
    point = [0.1, 0.03]
    start = [-1e9, -3e8]
    end = [1e-1 + 1e-7, 0.03]
    square = compute_exact_squared_distance(
        point, end, [[Fraction(a) - Fraction(b) for a, b in zip(start, end, strict=True)]]
    )
    assert join_one_pair("segments", point, start, end)["distance"] == pytest.approx(
        float(square) ** 0.5, rel=1e-12, abs=0
    )
    assert join_one_pair("balls", [1e8, 1e-3], [0, 0], 1e8)["distance"] == pytest.approx(5e-15, rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("pair", "distance", "position"),
    [
        (("lines", [1, 2], [0, 0], [3, 6]), 0, 1 / 3),
        (("lines", [2996, 4003], [0, 0], [3, 4]), 5, 1000),
        (("segments", [3, 4], [0, 0], [0, 0]), 5, 0),
        (("segments", [5, 4], [0, 0], [2, 0]), 5, 1),
        (("segments", [2, 0], [0, 0], [2, 0]), 0, 1),
        (("flats", [5, 3, 2], [1, 1, 0], [[2, 0, 0], [1, 1, 0]]), 2, [1, 2]),
        (("balls", [1, 1], [0, 0], 2), 0, None),
        (("balls", [3, 4], [0, 0], 5), 0, None),
    ],
)
def test_simple_cases_are_exact(pair, distance, position):
    actual = join_one_pair(*pair)
    assert (actual["distance"], actual.get("position")) == (distance, position and pytest.approx(position, rel=1e-15))


def test_ties_and_duplicates_are_ordered_by_row():
    starts = np.array([[0.1, 0.2], [-0.7, 0.3], [0.1, 0.2]])
    ends = np.array([[-0.9, 0.1], [0.1, 0.2], [-0.9, 0.1]])
    actual = netjoin.join(np.array([[0.7, 0.3]]), to_shape_input("segments", starts, ends), k=3).to_arrow()
    assert actual["right_row"].to_pylist() == [0, 1, 2] and len(set(actual["distance"].to_pylist())) == 1


@pytest.mark.parametrize("min_value", [0, -255])
def test_lines_through_the_origin_are_scanned_as_points_unless_signs_matter(min_value):
    rng = np.random.default_rng(9)
    points = rng.integers(min_value, 256, (200, 40))
    directions = rng.integers(0, 256, (300, 40))
    points[0] = 0
    directions[:40] = directions[:40] // 9
    lines = to_shape_input("lines", 0 * directions, directions)
    distances = compute_all_distances("lines", points, 0, directions)
    result = netjoin.join(points, lines, k=3, shard_rows=100)
    assert result.report["plan"]["method"] == ("cones" if min_value else "scan")
    assert_pairs(result, *distances, False, k=3)
    for method in ("scan", "cones"):
        assert_tables_equal(netjoin.join(points, lines, k=3, method=method).to_arrow(), result.to_arrow())


def test_the_position_on_a_line_through_the_origin_is_the_gain():
    images = np.random.default_rng(8).integers(1, 256, (50, 64), np.uint8)
    actual = netjoin.join(
        images * 0.25, Lines(pa.table({"image": to_vector_column(images)}), direction="image")
    ).to_arrow()
    assert actual.drop_columns(["left_row", "rank"]).to_pylist() == [
        {"right_row": row, "distance": 0, "position": pytest.approx(0.25)} for row in range(50)
    ]


@pytest.mark.parametrize(
    ("create_shapes", "valid_value", "invalid_value", "reason"),
    [
        (lambda table: Lines(table, point="a", direction="b"), [1, 0, 0], [0, 0, 0], "a zero direction"),
        (lambda table: Lines(table, point="a", direction="b"), [1.0, 0, 0], [1, np.nan, 0], "NaN"),
        (lambda table: Segments(table, start="a", end="b"), [1, 0, 0], [1, 0], "has 2 values"),
        (lambda table: Segments(table, start="a", end="b"), [1, 0, 0], None, "null"),
        (lambda table: Balls(table, center="a", radius="b"), 1, -1, "a negative radius"),
        (lambda table: Flats(table, point="a", basis="b"), [[1, 0, 0], [0, 1, 0]], [[1, 2, 3], [2, 4, 6]], "dependent"),
        (lambda table: Flats(table, point="a", basis="b"), [[1, 0, 0], [0, 1, 0]], [[1, 2], [2, 4, 6, 1]], "without 3"),
        (lambda table: Flats(table, point="a", basis="b"), [[1, 0, 0], [0, 1, 0]], None, "null"),
    ],
)
def test_invalid_rows_are_reported_or_skipped(create_shapes, valid_value, invalid_value, reason):
    shapes = create_shapes(
        pa.table({"a": [[0, 0, 1], [0, 0, 0], [0, 0, 2]], "b": [valid_value, invalid_value, valid_value]})
    )
    with pytest.raises(netjoin.NetjoinError, match=f"right input, row 1: .*{reason}"):
        netjoin.join(np.zeros((1, 3)), shapes)
    result = netjoin.join(np.zeros((1, 3)), shapes, k=3, on_invalid="skip")
    assert result.to_arrow()["right_row"].to_pylist() == [0, 2] and result.rejects["row"].to_pylist() == [1]


def test_basis_within_float32_rounding_of_dependent_is_rejected():
    first = np.array([[0.3, 0.7, 1.1]], np.float32)
    with pytest.raises(netjoin.NetjoinError, match="dependent"):
        netjoin.join(
            np.ones((1, 3)), to_shape_input("flats", first, np.stack([first, first * np.float32(0.1)], axis=1))
        )


TABLE = pa.table({"p": [[0.0, 0.0]], "d": [[1.0, 0.0]], "wide": [[1, 2, 3, 4]], "name": ["a"], "r": [1]})
LINES = Lines(TABLE, point="p", direction="d")
POINTS = np.ones((1, 2))


@pytest.mark.parametrize(
    ("left", "right", "options", "message"),
    [
        (LINES, None, {}, "other side must be points"),
        (LINES, LINES, {}, "other side must be points"),
        (Lines(TABLE, direction="wide"), LINES, {}, "other side must be points"),
        (np.ones((1, 3)), LINES, {}, "lie in 2 dimensions"),
        (np.ones((1, 4)), LINES, {}, "lie in 2 dimensions"),
        (POINTS, LINES, {"metric": "cosine"}, "distance of their own"),
        (POINTS, Lines(TABLE, point="p"), {}, "`direction` of Lines is None"),
        (POINTS, Lines(TABLE, point="p", direction="e"), {}, "no column 'e'"),
        (POINTS, Lines(TABLE, point="p", direction="name"), {}, "'name'.* holds string"),
        (POINTS, Lines(TABLE, point="p", direction="wide"), {}, "needs 2 values"),
        (POINTS, Balls(TABLE, center="p", radius="d"), {}, "needs one number"),
        (POINTS, Lines(POINTS, direction="d"), {}, "named columns"),
        (POINTS, POINTS, {"method": "cones"}, "cannot search"),
    ],
)
def test_invalid_arguments_raise(left, right, options, message):
    with pytest.raises(netjoin.NetjoinError, match=message):
        netjoin.join(left, right, **options)


@parametrize_side
def test_an_empty_side_gives_an_empty_result(shapes_on_left):
    for points, shapes in ((POINTS[:0], LINES), (POINTS, Lines(TABLE.slice(0, 0), point="p", direction="d"))):
        actual = join_shapes(points, shapes, shapes_on_left).to_arrow()
        assert len(actual) == 0 and "position" in actual.column_names


def test_cli_joins_audits_and_distinguishes_jobs(tmp_path, capsys):
    (segments_path := tmp_path / "roads.csv").write_text("id,x1,y1,x2,y2\nA1,0,0,4,0\nB2,0,5,0,9\n")
    pq.write_table(pa.table({"x": [1.0, 1.0], "y": [1.0, 8.0]}), points_path := tmp_path / "homes.parquet")

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            cli.main([*map(str, arguments)])
        return exit_info.value.code

    join = ["join", points_path, segments_path, "--out", out := tmp_path / "out", "--on", "x,y", "--right-shape"]
    assert run_command(*join, "segments(start=[x1, y1], end=[x2, y2])") == 0
    actual = pq.read_table(out).to_pydict()
    assert (actual["right_id"], actual["distance"], actual["position"]) == (["A1", "B2"], [1, 1], [0.25, 0.75])
    capsys.readouterr()
    assert run_command("audit", out, "--json") == 0 and json.loads(capsys.readouterr().out)["rows"] == 2
    assert run_command(*join, "lines(point=[x1, y1], direction=[x2, y2])") == 2
    assert "another job" in capsys.readouterr().err
    assert run_command(*join, "circles(center=c)") == 2
    assert "balls(center=, radius=)" in capsys.readouterr().err


@given(
    st.sampled_from(SHAPE_TYPES),
    st.booleans(),
    st.integers(1, 7),
    st.integers(1, 90),
    st.sampled_from([None, 1, 4]),
    st.data(),
)
def test_output_on_integer_grid_matches_unpruned_join(shape_type, shapes_on_left, dimensions, count, k, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    points, anchors, first_vectors, second_vectors = rng.integers(
        0, data.draw(st.integers(1, 6)), (4, count, dimensions)
    )
    parameters = {"flats": np.stack([first_vectors, second_vectors], axis=1), "balls": first_vectors[:, 0]}.get(
        shape_type, first_vectors
    )
    sides = points * data.draw(st.sampled_from([1, 1000, 0.1])), to_shape_input(shape_type, anchors, parameters)
    radius = data.draw(st.sampled_from([0, 1, 2] + [None] * bool(k)))
    shard_rows = data.draw(st.sampled_from([None, 30]))
    try:
        actual = join_shapes(*sides, shapes_on_left, k=k, radius=radius, on_invalid="skip", shard_rows=shard_rows)
    except netjoin.NetjoinError as error:  # allowed only if every shape is degenerate
        assert f"is invalid ({count} rejected)" in str(error)
        assert shape_type == "flats" or not first_vectors.any()
        return
    all_pairs = join_shapes(*sides, shapes_on_left, radius=1e9, on_invalid="skip").to_arrow().to_pylist()
    assert len(all_pairs) == count * (count - len(actual.rejects))
    expected = [
        row for row in all_pairs if row["rank"] <= (k or count) and (radius is None or row["distance"] <= radius)
    ]
    assert actual.to_arrow().to_pylist() == expected


@pytest.mark.parametrize("shape_type", ["lines", "segments"])
def test_shape_index_accepts_rows_and_queries_from_other_distributions(shape_type, tmp_path):
    rng = np.random.default_rng(10)
    anchors, parameters = np.abs(rng.normal(size=(2, 120, 40)))
    anchors[:100] = 0
    parameters[100:] = parameters[100:] * -50
    index = netjoin.Index.build(to_shape_input(shape_type, anchors[:100], parameters[:100]), tmp_path / "index")
    index.add(to_shape_input(shape_type, anchors[100:], parameters[100:]))
    for points in (np.abs(rng.normal(size=(30, 40))), parameters[100:] / 2 + anchors[100:] / 2 + 1):
        assert_pairs(
            netjoin.join(points, index, k=2),
            *compute_all_distances(shape_type, points, anchors, parameters),
            False,
            k=2,
        )
