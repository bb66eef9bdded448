"""Coordinate systems, angular units and axis order: the declaration decides, and a mismatch is refused."""

import json
import math
import subprocess
import sys

import geopandas
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import pytest
import shapely

import netjoin
from netjoin.request.axis_names import infer_axis_order

LONGITUDES, LATITUDES = [12.0, 12.5], [45.0, 45.0]
BOTH_ZONES = r"(?=.*EPSG:32632)(?=.*EPSG:32633)"


class WkbType(pa.ExtensionType):
    """Arrow writes this as Parquet's GEOMETRY or GEOGRAPHY type."""

    def __init__(self, metadata):
        self.metadata = metadata
        super().__init__(pa.binary(), "geoarrow.wkb")

    def __arrow_ext_serialize__(self):
        return json.dumps(self.metadata).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls(json.loads(serialized))


def make_frame(crs):
    return geopandas.GeoDataFrame(geometry=geopandas.points_from_xy(LONGITUDES, LATITUDES), crs=4326).to_crs(crs)


def make_table(crs, x=LONGITUDES, y=LATITUDES):
    metadata = {"geo": json.dumps({"columns": {"geometry": {"encoding": "WKB", "crs": crs}}})}
    return pa.table({"geometry": shapely.to_wkb(shapely.points(x, y))}, metadata=metadata)


def write_native_parquet(path, **metadata):
    column = pa.ExtensionArray.from_storage(WkbType(metadata), make_table(None)["geometry"].chunk(0))
    pq.write_table(pa.table({"geometry": column}), path, store_schema=False)
    return path


def get_distances(*inputs, **options):
    return netjoin.join(*inputs, **options).to_arrays().distances.ravel().tolist()


@pytest.mark.parametrize("function", [netjoin.join, netjoin.plan])
def test_two_sides_in_different_systems_are_refused(function, tmp_path):
    make_frame(32633).to_parquet(tmp_path / "right.parquet")
    with pytest.raises(netjoin.NetjoinError, match=BOTH_ZONES):
        function(make_frame(32632), tmp_path / "right.parquet")


@pytest.mark.parametrize(("crs", "metric"), [(32633, None), (32633, "haversine"), (4267, "haversine")])
def test_a_mismatch_is_reported_before_the_metric_is_checked(crs, metric):
    with pytest.raises(netjoin.NetjoinError, match=f"left input .*EPSG:4326.* right input .*EPSG:{crs}"):
        netjoin.join(make_frame(4326), make_frame(crs), metric=metric)


def test_reprojecting_as_advised_works():
    assert get_distances(make_frame(32632).to_crs(32633), make_frame(32633)) == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.parametrize("code", [32633, 3035, 4326, 4283])
def test_spellings_of_one_system_agree(code):
    crs = pyproj.CRS(code)
    metric = "haversine" if crs.is_geographic else None
    with_height = pyproj.CRS(f"EPSG:{code}+5773").to_json_dict()
    for spelling in (f"EPSG:{code}", f"srid:{code}", crs.to_wkt(), crs.to_wkt("WKT1_ESRI"), with_height, None):
        assert get_distances(make_table(spelling), make_table(crs.to_json_dict()), metric=metric) == [0, 0]


def test_systems_without_a_code_are_distinguished_by_their_parameters():
    left, right = (make_table(f"+proj=aeqd +lon_0={longitude} +datum=WGS84") for longitude in (11, 12))
    with pytest.raises(netjoin.NetjoinError, match=r"origin 11.*origin 12"):
        netjoin.join(left, right)


def test_files_of_one_input_in_different_systems_are_refused(tmp_path):
    for crs in (32632, 32633):
        make_frame(crs).to_parquet(tmp_path / f"{crs}.parquet")
    with pytest.raises(netjoin.NetjoinError, match=r"32632\.parquet .*EPSG:32632.*32633\.parquet .*EPSG:32633"):
        netjoin.dedup(tmp_path, 1)


def test_an_index_refuses_queries_and_additions_in_another_system(tmp_path):
    netjoin.Index.build(make_frame(32633), tmp_path / "index")
    index = netjoin.Index.open(tmp_path / "index")
    with pytest.raises(netjoin.NetjoinError, match=BOTH_ZONES):
        netjoin.join(make_frame(32632), index)
    with pytest.raises(netjoin.NetjoinError, match=BOTH_ZONES):
        index.add(make_frame(32632))
    assert index.add(make_frame(32633)) == range(2, 4)
    assert get_distances(make_frame(32633), index) == [0, 0]


def test_an_index_without_a_system_takes_the_first_that_is_added(tmp_path):
    index = netjoin.Index.build(np.zeros((1, 2)), tmp_path / "index")
    with pytest.raises(netjoin.NetjoinError, match=r"in degrees.* The index uses euclidean"):
        index.add(make_frame(4326))
    index.add(make_frame(32633))
    with pytest.raises(netjoin.NetjoinError, match=BOTH_ZONES):
        index.add(make_frame(32632))


def test_the_columns_of_shapes_must_share_a_projected_system():
    def make_segments(start_crs, end_crs):
        frame = make_frame(start_crs).assign(end=make_frame(end_crs).geometry.values[::-1])
        return netjoin.Segments(frame, start="geometry", end="end")

    assert get_distances(make_frame(32633), make_segments(32633, 32633)) == pytest.approx([0, 0], abs=1e-6)
    for segments in (make_segments(32633, 32632), make_segments(32632, 32632)):
        with pytest.raises(netjoin.NetjoinError, match=BOTH_ZONES):
            netjoin.join(make_frame(32633), segments)
    with pytest.raises(netjoin.NetjoinError, match="Shapes need a plane"):
        netjoin.join(np.zeros((1, 2)), make_segments(4326, 4326))


def describe_with_unit_objects():
    description = pyproj.CRS(4283).to_json_dict()
    for axis in description["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "AngularUnit", "name": "Degree", "conversion_factor": 0.0174532925199433}
    return description


@pytest.mark.parametrize("crs", ["EPSG:4283", "urn:ogc:def:crs:EPSG::4326", describe_with_unit_objects()])
def test_a_geographic_system_is_never_a_plane(crs):
    with pytest.raises(netjoin.NetjoinError, match=r'in degrees.*"haversine"'):
        netjoin.join(make_table(crs))
    assert get_distances(make_table(crs), np.array([LATITUDES, LONGITUDES]).T, metric="haversine") == [0, 0]
    assert get_distances(make_table(crs), np.array([LONGITUDES, LATITUDES]).T, metric="angular") == [0, 0]


def test_grads_from_paris_are_converted():
    grads, degrees = (
        make_table("EPSG:4807", [0, 10, -200], [50, 100, 0]),
        [[2.33722917, 45], [0, 90], [182.33722917, 0]],
    )
    assert get_distances(grads, np.array(degrees), metric="angular") == pytest.approx([0, 0, 0], abs=1e-8)


@pytest.mark.parametrize("metadata", [{"crs": "OGC:CRS84"}, {"crs": "EPSG:4283"}, {"edges": "spherical"}])
def test_parquet_geometry_types_in_degrees(tmp_path, metadata):
    path = write_native_parquet(tmp_path / "points.parquet", **metadata)
    with pytest.raises(netjoin.NetjoinError, match="in degrees"):
        netjoin.join(path)
    assert get_distances(path, make_table(None), metric="haversine") == [0, 0]


@pytest.mark.parametrize("crs", ["EPSG:32633", "srid:32633", pyproj.CRS(32633).to_json_dict()])
def test_parquet_geometry_types_in_metres(tmp_path, crs):
    path = write_native_parquet(tmp_path / "points.parquet", crs=crs)
    with pytest.raises(netjoin.NetjoinError, match=r'projected.*EPSG:32633.*"euclidean"'):
        netjoin.join(path, metric="haversine")
    assert get_distances(path) == [0.5, 0.5]


@pytest.mark.parametrize(
    ("crs", "message"),
    [("EPSG:4978", "geocentric"), ("IAU_2015:49900", 'another body.*"angular"'), ("EPSG:1", "unknown coordinate")],
)
def test_systems_without_a_distance_on_the_earth_are_refused(crs, message):
    with pytest.raises(netjoin.NetjoinError, match=message):
        netjoin.join(make_table(crs), metric="haversine")


def test_only_other_systems_than_wgs84_need_the_extra(tmp_path):
    for crs in (4326, 32633):
        make_frame(crs).to_parquet(tmp_path / f"{crs}.parquet")
    pq.write_table(make_table("OGC:CRS84"), tmp_path / "crs84.parquet")
    script = """
import sys, netjoin
sys.modules["pyproj"] = None
print(len(netjoin.join("4326.parquet", "crs84.parquet", metric="haversine")))
netjoin.join("32633.parquet")
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "2\n"
    assert "pip install 'netjoin[geo]'" in process.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "names",
    [
        "lon lat", "ra dec", "x y", "decimalLongitude decimalLatitude", "easting northing", "RAJ2000 DEJ2000",
        "INTPTLON INTPTLAT", "dec_long_va dec_lat_va", "lon_y lat_x", "lng1 lat1", "GPSLongitude GPSLatitude",
        "xcoord ycoord", "POINT_X POINT_Y", "glon glat", "l b", "right_ascension declination", "Longitude other",
    ],
)  # fmt: skip
def test_naming_styles(names):
    assert infer_axis_order(names.split()).is_longitude_first
    assert not infer_axis_order(names.split()[::-1]).is_longitude_first


@pytest.mark.parametrize("names", ["a b", "plate along", "rate decay", "latlon_0 latlon_1", "lat1 lat2", "x y z", "v"])
def test_other_names_imply_no_axis_order(names):
    assert infer_axis_order(names.split()) is None


@pytest.mark.parametrize("names", [["ra", "dec"], ["x", "y"], ["decimalLongitude", "decimalLatitude"]])
@pytest.mark.parametrize("metric", ["haversine", "angular"])
def test_swapped_names_are_refused_with_the_right_order(names, metric, tmp_path):
    table = pa.table([LONGITUDES, LATITUDES], names)
    expected = names if metric == "angular" else names[::-1]
    with pytest.raises(netjoin.NetjoinError, match="look swapped") as error:
        netjoin.join(table, on=expected[::-1], metric=metric)
    assert f" on={json.dumps(expected)}" in str(error.value)
    assert get_distances(table, make_frame(4326), on=expected, right_on="geometry", metric=metric) == [0, 0]
    with pytest.raises(netjoin.NetjoinError, match="look swapped"):
        netjoin.Index.build(table, tmp_path / "index", on=expected, metric=metric).add(table, on=expected[::-1])


@pytest.mark.parametrize(
    ("names", "message"), [(["northing", "easting"], "opposite axis orders"), (["lon", "lat"], "look like degrees")]
)
def test_named_columns_must_suit_a_projected_geometry(names, message):
    with pytest.raises(netjoin.NetjoinError, match=message):
        table = pa.table([LONGITUDES, LATITUDES], names)
        netjoin.join(table, make_frame(32633), on=names, right_on="geometry", metric="euclidean")


@pytest.mark.parametrize("options", [{"k": 3}, {"k": 3, "shard_rows": 60}, {"k": 3, "method": "vptree"}])
def test_angular_neighbours_match_the_law_of_cosines(options):
    left, right = np.random.default_rng(0).uniform([0, -90], [360, 90], (2, 200, 2))
    (left_ra, left_dec), (right_ra, right_dec) = np.radians(left).T[:, :, None], np.radians(right).T
    cosines = np.sin(left_dec) * np.sin(right_dec) + np.cos(left_dec) * np.cos(right_dec) * np.cos(left_ra - right_ra)
    result = netjoin.join(left, right, metric="angular", **options)
    np.testing.assert_array_equal(result.to_arrays().rows, np.argsort(-cosines)[:, :3])
    np.testing.assert_allclose(result.to_arrays().distances, np.sort(np.degrees(np.arccos(cosines)))[:, :3], atol=1e-9)
    assert netjoin.audit(result)["passed"]


@pytest.mark.parametrize("radius", [1, "1deg", "60arcmin", "3600 arcsec", "3.6e6mas", f"{math.radians(1.0001)}rad"])
def test_an_angular_radius_is_inclusive_in_any_unit(radius):
    right = np.array([[359, 0], [0, 1], [1.01, 0], [0, -1.01]])
    pairs = netjoin.join(np.zeros((1, 2)), right, metric="angular", radius=radius).to_arrow()
    assert (pairs["right_row"].to_pylist(), pairs["distance"].to_pylist()) == ([0, 1], [1, 1])


@pytest.mark.parametrize("encoding", ["WKB", "geoarrow"])
def test_polars_keeps_the_declared_system(encoding):
    frame = polars.from_arrow(pa.table(make_frame(32632).to_arrow(geometry_encoding=encoding)))
    for left in (frame, frame["geometry"]):
        with pytest.raises(netjoin.NetjoinError, match=BOTH_ZONES):
            netjoin.join(left, make_frame(32633))
