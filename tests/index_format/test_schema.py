"""A new index has exactly the stored keys and file names of format 2. A failure here needs a new format version."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fixtures.write_format_1 import CASES
from index_format.archive import extract_case
from netjoin import Index, NetjoinError
from netjoin.index_format import v2
from netjoin.index_format.catalog_io import read_catalog

CATALOG_FILE = "netjoin-index.json"
EXPECTED_CATALOG_KEYS = {
    "": "format_version space vectors on by carried schema segments partition removed groups generation",
    "space": "name text options bytecode",
    "vectors": "side on dtype dimensions holds size crs normalize",
    "segments": "folder first_row chunks files",
    "segments.chunks": "name first_row span rows dtype longest_row carried_bytes removed",
    "segments.files": "stamp digest rows superseded",
    "partition": "folder segments method partitioner prescale cell_rows shard_rows function_version",
}
EXPECTED_FILE_KEYS = {
    "netjoin-index.json": "",
    "netjoin.lock": "",
    "groups/N.parquet": "word",
    "removed/rows.parquet": "rows",
    "rows/input-right-N.parquet": "values norms keys rows",
    "rows/carried-input-right-N.parquet": "id group",
    "rows/keys-input-right-N.parquet": "keys",
    "rows/present-input-right-N.parquet": "present",
    "shards/index-atlas.npz": "leaves districts radii slack_keys slack",
    "shards/index-axes.npz": "axes stages head kept stretch",
    "shards/index-members-right-N.npz": "rows leaf compact",
    "shards/index-shard-right-N.parquet": "values norms keys copies cell",
    "shards/index-summary-N.npz": "centres costs",
    "shards/index-tree.npz": "large_groups blocks origins centres first_child child_counts",
    "shards/sample.parquet": "values norms keys rows",
    "shards/sizes.parquet": "sizes",
    "shards/witness.npz": "places longest_row",
}


def write_input(path, row_count):
    """Write random rows, of which the last is invalid."""
    vectors = np.random.default_rng(row_count).random((row_count, 4))
    vectors[-1] = np.nan
    groups = ["a", "b"] * (row_count // 2)
    pq.write_table(pa.table({"id": range(row_count), "vector": vectors.tolist(), "group": groups}), path)
    return path


@pytest.fixture(scope="module")
def index_directory(tmp_path_factory):
    """An index that has every optional file and key."""
    directory = tmp_path_factory.mktemp("schema")
    options = {"by": "group", "shard_rows": 80, "on_invalid": "skip"}
    index = Index.build(write_input(directory / "rows.parquet", 200), directory / "index", **options)
    index.add(write_input(directory / "rows.parquet", 10), replace="id", on_invalid="skip")
    return directory / "index"


def read_json_catalog(directory):
    return json.loads((directory / CATALOG_FILE).read_text())


def list_key_paths(value, prefix=""):
    """Yield the dotted path of every key in nested JSON."""
    if isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from list_key_paths(item, f"{prefix}{key}.")


def read_file_keys(path):
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return set(arrays)
    return set(pq.read_schema(path).names) if path.suffix == ".parquet" else set()


def test_catalog_has_the_format_2_keys(index_directory):
    catalog = read_json_catalog(index_directory)
    expected = {f"{path}.{key}".lstrip(".") for path, keys in EXPECTED_CATALOG_KEYS.items() for key in keys.split()}
    assert set(list_key_paths(catalog)) == expected
    assert catalog["format_version"] == Index.open(index_directory).info["format_version"] == 2


def test_files_have_the_format_2_names_and_keys(index_directory):
    actual = {}
    for path in index_directory.rglob("*.*"):
        name = re.sub(r"-[0-9a-f]{32}", "", path.relative_to(index_directory).as_posix())
        actual[re.sub(r"\d+", "N", name)] = read_file_keys(path)
    assert actual == {name: set(keys.split()) for name, keys in EXPECTED_FILE_KEYS.items()}


def test_catalog_round_trips(index_directory):
    encoded = v2.encode_catalog(read_catalog(str(index_directory)))
    assert json.loads(json.dumps(encoded)) == read_json_catalog(index_directory)


@pytest.mark.parametrize("name", [name for name in CASES if name != "function"])  # a digest depends on the Python
def test_spaces_and_column_types_are_stored_as_in_format_1(name, tmp_path):
    directory, case = extract_case(name, tmp_path), CASES[name]
    Index.build(
        case.wrap_right(pq.read_table(directory / "added.parquet")), tmp_path / "new", on="value", metric=case.metric
    )
    actual, expected = read_json_catalog(tmp_path / "new"), read_json_catalog(directory / "index")
    assert actual["space"] == expected["space"] | {"bytecode": None}
    assert actual["vectors"]["holds"] == expected["vectors"]["holds"]


def test_a_change_migrates_format_1_and_keeps_the_marker_of_0_3_0(tmp_path):
    directory = extract_case("euclidean", tmp_path) / "index"
    index = Index.open(directory)
    assert index.info["format_version"] == 1
    index.remove([1])
    assert (index.info["format_version"], index.info["normalize"]) == (2, "none")
    assert read_catalog(str(directory)).is_built_by_0_3_0


@pytest.mark.parametrize("changes", [{"vectors": {}}, {"segments": [{}]}, {"schema": "AAAA"}, {"format_version": "2"}])
def test_a_corrupt_catalog_is_reported(index_directory, tmp_path, changes):
    (tmp_path / CATALOG_FILE).write_text(json.dumps(read_json_catalog(index_directory) | changes))
    with pytest.raises(NetjoinError, match="is damaged"):
        Index.open(tmp_path)
