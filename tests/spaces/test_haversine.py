"""Haversine, and points from GeoParquet."""

import math

import geopandas
import numpy as np
import pyarrow as pa
import pytest
import shapely
from sklearn.metrics.pairwise import haversine_distances

import netjoin
from support.forcing import force_low_memory

EARTH_RADIUS = 6_371_008.8
METRES_PER_DEGREE = EARTH_RADIUS * math.pi / 180


def generate_coordinates(row_count, seed):
    """Return (latitude, longitude) rows: a third uniform, a third at a pole and a third on the antimeridian."""
    rng = np.random.default_rng(seed)
    latitudes = np.degrees(np.arcsin(rng.uniform(-1, 1, row_count)))
    coordinates = np.column_stack([latitudes, rng.uniform(-180, 360, row_count)])
    coordinates[::3, 0] = 90 - rng.random(len(coordinates[::3])) * 0.01
    coordinates[1::3] = rng.normal([0, 180], 1e-3, coordinates[1::3].shape)
    return coordinates


def compute_expected_distances(left, right):
    return EARTH_RADIUS * haversine_distances(np.radians(left), np.radians(right))


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ((0, 179.9), (0, -179.9), 2 * (180 - 179.9) * METRES_PER_DEGREE),
        ((89.9, 0), (89.9, 180), 2 * (90 - 89.9) * METRES_PER_DEGREE),
        ((90, 10), (90, -70), 0),
        ((12, -180), (12, 180), 0),
        ((12, 350), (12, -10), 0),
        ((45, 7), (45 + 2**-40, 7), 2**-40 * METRES_PER_DEGREE),
        ((60, 180 - 2**-40), (60, -180), 2**-41 * METRES_PER_DEGREE),
        ((30, 10), (-30, -170), 180 * METRES_PER_DEGREE),
        ((30, 10), (-30 + 2**-25, -170), (180 - 2**-25) * METRES_PER_DEGREE),
        ((0, 0), (0, 23.07), 23.07 * METRES_PER_DEGREE),
        ((0, 0), (0, 23.08), 23.08 * METRES_PER_DEGREE),
    ],
)
def test_distances_are_accurate_from_nanometres_to_the_antipode(left, right, expected):
    actual = netjoin.join(np.array([left]), np.array([right]), metric="haversine").to_arrays().distances.item()
    assert actual == pytest.approx(expected, rel=2e-15, abs=0)
    assert len(netjoin.join(np.array([right]), np.array([left]), metric="haversine", radius=actual).to_arrow()) == 1


@pytest.mark.parametrize("options", [{"k": 4}, {"k": 700}, {"k": 4, "shard_rows": 80}])
def test_neighbours_match_brute_force(options):
    left, right = generate_coordinates(200, 0), generate_coordinates(700, 1)
    rows, distances = netjoin.join(left, right, metric="haversine", **options).to_arrays()
    distance_matrix = compute_expected_distances(left, right)
    np.testing.assert_allclose(distances, np.sort(distance_matrix)[:, : options["k"]], rtol=1e-9, atol=1e-7)
    np.testing.assert_allclose(distances, np.take_along_axis(distance_matrix, rows, axis=1), rtol=1e-9, atol=1e-7)


@pytest.mark.parametrize(("radius", "expected"), [(50, 50), ("0.05 km", 50), ("300mi", 482_803.2), ("1e5KM", 1e8)])
def test_radius_accepts_a_unit(radius, expected):
    data = generate_coordinates(150, 2)
    with force_low_memory():
        result = netjoin.join(data, metric="haversine", radius=radius, shard_rows=60)
    assert len(result.to_arrow()) == (compute_expected_distances(data, data) <= expected).sum() - len(data)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": [120], "b": [30]}, {}, "row 0: latitude 120.0 .* swapped"),
        ({"a": [1], "b": [400]}, {}, "row 0: longitude 400.0"),
        ({"a": [1, math.inf], "b": [1, 1]}, {}, "row 1: .* infinite"),
        ({"pickup_lng": [1], "pickup_lat": [2]}, {}, "look swapped"),
        ({"a": [1], "b": [2], "c": [3]}, {}, "3 dimensions.*latitude and then a longitude"),
        ({"a": [1], "b": [2]}, {"radius": "3 leagues"}, "one of: .*km"),
        ({"lat": [1], "lon": [2]}, {"metric": None}, '"haversine" for metres'),
    ],
)
def test_invalid_coordinates_and_options_are_rejected(columns, options, message):
    with pytest.raises(netjoin.NetjoinError, match=message):
        netjoin.join(pa.table(columns), on=list(columns), **{"metric": "haversine"} | options)


CITIES = np.array([[48.85, 2.35], [35.68, 139.69], [-33.87, 151.21], [51.5, -0.12]])


def create_city_frame(*heights):
    return geopandas.GeoDataFrame(geometry=geopandas.points_from_xy(*CITIES.T[::-1], *heights), crs="EPSG:4326")


@pytest.fixture(params=["frame", "WKB", "geoarrow", "arrow WKB", "arrow geoarrow"])
def create_input(request, tmp_path):
    """Return a function that converts a GeoDataFrame to each supported form of input."""

    def convert_frame(data):
        if request.param.startswith("arrow"):
            return pa.table(data.to_arrow(geometry_encoding=request.param.split()[1]))
        if request.param != "frame":
            data.to_parquet(tmp_path / "points.parquet", geometry_encoding=request.param)
        return data if request.param == "frame" else tmp_path / "points.parquet"

    return convert_frame


@pytest.mark.parametrize("heights", [(), ([1, 2, 3, 4],)])
def test_geometries_are_read_with_their_longitude_first(create_input, heights):
    rows, distances = netjoin.join(create_input(create_city_frame(*heights)), CITIES, metric="haversine").to_arrays()
    assert (rows.ravel().tolist(), distances.max()) == ([0, 1, 2, 3], 0)


def test_metric_must_match_the_crs(create_input):
    with pytest.raises(netjoin.NetjoinError, match=r'in degrees.*"haversine"'):
        netjoin.join(create_input(create_city_frame()))
    projected = create_city_frame().to_crs(3857)
    with pytest.raises(netjoin.NetjoinError, match=r'projected.*"euclidean"'):
        netjoin.join(create_input(projected), metric="haversine")
    distances = netjoin.join(create_input(projected)).to_arrays().distances
    assert distances[0, 0] == pytest.approx(projected.geometry[0].distance(projected.geometry[3]))


def test_non_point_geometries_are_rejected(create_input):
    with pytest.raises(netjoin.NetjoinError, match=r"not a point|other than points"):
        netjoin.join(
            create_input(create_city_frame().set_geometry([shapely.box(0, 0, 1, 1)] * 4, crs=4326)), metric="haversine"
        )


def test_wkb_without_metadata_is_read_in_either_byte_order():
    point = shapely.set_srid(shapely.Point(*CITIES[1, ::-1]), 4326)
    column = [shapely.to_wkb(point, byte_order=0), shapely.to_wkb(point, include_srid=True), None, b"", b"\1\1\0\0\0"]
    result = netjoin.join([*column, shapely.Point().wkb], CITIES, metric="haversine", radius=0, on_invalid="skip")
    assert result.to_arrow()["right_row"].to_pylist() == [1, 1]
    assert result.rejects["row"].to_pylist() == [2, 3, 4, 5]
