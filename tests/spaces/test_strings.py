"""Edit and Hamming distances, against RapidFuzz and SciPy."""

from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein
from scipy.spatial.distance import cdist

import netjoin
from netjoin_workers.methods import bit_parallel
from support import oracle
from support.comparisons import assert_at_most
from support.forcing import force_low_memory


def generate_words(count, seed, lengths=(0, 12), letters="abcá猫😀"):
    """Return random strings. The default alphabet has á and a, which are equal in their low seven bits."""
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list(letters), rng.integers(*lengths))) for _ in range(count)]


def add_typos(text, edits, rng):
    for index in rng.integers(len(text), size=edits):
        text = text[:index] + "xy"[: rng.integers(3)] + text[index + rng.integers(2) :]
    return text


def compute_edit_distances(left, right):
    return process.cdist(left, right, scorer=Levenshtein.distance).astype(float)


def to_binary_column(byte_rows):
    return pa.array([row.tobytes() for row in byte_rows])


def compute_hamming_distances(left, right):
    return np.rint(cdist(left, right, "hamming") * left.shape[1])


def generate_inputs(encoding):
    """Return the metric, both columns, and the left-right and right-right distance tables."""
    rng = np.random.default_rng(1)
    if encoding == "words":
        left, right = generate_words(150, 1), generate_words(1400, 2)
        return (
            "levenshtein",
            pa.array(left),
            pa.array(right),
            compute_edit_distances(left, right),
            compute_edit_distances(right, right),
        )
    rows = rng.integers(0, 2 if encoding == "bits" else 3, (1550, 24 if encoding == "bits" else 9), np.uint8)
    column = to_binary_column(np.packbits(rows, axis=1)) if encoding == "bits" else pa.array((rows * 31).tolist())
    table = compute_hamming_distances(rows, rows[150:])
    return "hamming", column[:150], column[150:], table[:150], table[150:]


def assert_exact(result, table, k=None, radius=None, eligible=True):
    actual = result.to_arrow()
    actual = list(
        zip(*(actual[name].to_pylist() for name in ("left_row", "right_row", "rank", "distance")), strict=True)
    )
    within = np.broadcast_to(eligible, table.shape) & (table <= (np.inf if radius is None else radius))
    if k:  # prefilter, because the oracle is slow
        within &= table <= np.sort(np.where(within, table, np.inf))[:, :k][:, -1:]
    expected = oracle.find_pairs(table, within, k, radius)
    assert expected
    assert actual == expected


parametrize_encoding = pytest.mark.parametrize("encoding", ["words", "bits", "positions"])


@parametrize_encoding
@pytest.mark.parametrize("options", [{"k": 1}, {"k": 7, "shard_rows": 300}, {"radius": 3.5}, {"k": 300, "radius": 5}])
def test_matches_equal_a_brute_force(encoding, options):
    metric, left, right, table, _ = generate_inputs(encoding)
    result = netjoin.join(pa.table({"x": left}), pa.table({"x": right}), on="x", metric=metric, **options)
    assert_exact(result, table, options.get("k"), options.get("radius"))


@parametrize_encoding
@pytest.mark.parametrize("limit", [{"k": 3}, {"radius": 3}])
@pytest.mark.parametrize("setting", ["plain", "groups", "disk"])
def test_self_joins_with_groups_and_predicates(encoding, limit, setting):
    metric, _, column, _, table = generate_inputs(encoding)
    rng = np.random.default_rng(2)
    group = rng.geometric(0.3, len(column))
    time = rng.integers(50, size=len(column))
    eligible = ~np.eye(len(column), dtype=bool)
    options = {}
    if setting != "plain":
        eligible &= (group[:, None] == group) & (time[:, None] > time)
        options = {"by": "group", "where": "time > time", "shard_rows": 500 if setting == "disk" else None}
    with force_low_memory() if setting == "disk" else nullcontext():
        data = pa.table({"x": column, "group": group, "time": time})
        result = netjoin.join(data, on="x", metric=metric, **limit, **options)
        assert_exact(result, table, eligible=eligible, **limit)


@parametrize_encoding
@pytest.mark.parametrize("guarantee", [{"eps": 0.5}, {"recall": 0.9}])
def test_approximate_modes_meet_their_guarantee(encoding, guarantee):
    metric, left, right, table, _ = generate_inputs(encoding)
    result = netjoin.join(pa.table({"x": left}), pa.table({"x": right}), on="x", metric=metric, k=4, **guarantee)
    rows, distances = result.to_arrays()
    np.testing.assert_array_equal(distances, np.take_along_axis(table, rows, axis=1))
    assert_at_most(distances, np.sort(table)[:, :4] * (1 + guarantee.get("eps", 0)))


def test_each_code_point_is_one_edit():
    result = netjoin.join(["x"], ["é", "猫", "😀", "", "x"], metric="levenshtein", k=5)
    assert result.to_arrays().distances.tolist() == [[0, 1, 1, 1, 1]]


@pytest.mark.parametrize("limit", [{"k": 2}, {"radius": 9}, {"radius": 1e300}])
def test_long_strings_of_very_different_lengths(limit):
    rng = np.random.default_rng(3)
    originals = [
        generate_words(1, size, (size, size + 1), "abcdĀȀ")[0] for size in (20, 63, 64, 65, 128, 200, 511, 513, 1500)
    ]
    texts = ["", *(add_typos(text, edits, rng) for text in originals for edits in (0, 1, 4, 15))]
    result = netjoin.join(texts, metric="levenshtein", **limit)
    assert_exact(result, compute_edit_distances(texts, texts), eligible=~np.eye(len(texts), dtype=bool), **limit)


@pytest.mark.parametrize("limit", [{"k": 40}, {"radius": 300}])
def test_long_strings_whose_best_path_deviates_from_the_diagonal(limit):
    rng = np.random.default_rng(4)
    (text,) = generate_words(1, 0, (1600, 1601), "abcdefgh")
    texts = [add_typos(text[shift:] + text[:shift], 3, rng) for shift in (0, 20, 63, 64, 65, 129, 140, 600)]
    texts += [f"x{text[cut:700]}{text[700 + cut :]}y" for cut in (1, 64, 100, 500)]
    result = netjoin.join(texts, metric="levenshtein", **limit)
    assert_exact(result, compute_edit_distances(texts, texts), eligible=~np.eye(len(texts), dtype=bool), **limit)


@pytest.mark.parametrize(
    ("metric", "rows", "radius"),
    [
        ("levenshtein", ["ab", "ac"], 1),
        ("hamming", ["ab", "ac"], 1),
        ("ulam", [[0, 1], [1, 0]], 1),
        ("jaccard", [[5, 6], [5, 7]], 2 / 3),
    ],
)
def test_audit_detects_false_negative_at_exactly_the_radius(metric, rows, radius, monkeypatch):
    assert len(netjoin.join(rows, metric=metric, radius=radius)) == 2
    monkeypatch.setattr("netjoin_workers.topk.collectors.RangeCollector.push_candidates", lambda *arguments: None)
    with pytest.raises(AssertionError, match="the guarantee is violated"):
        netjoin.join(rows, metric=metric, radius=radius)


@pytest.mark.parametrize("min_queries", [0, 10**6])
def test_many_blocks_with_and_without_first_bounds(min_queries, monkeypatch):
    monkeypatch.setattr(bit_parallel, "_MIN_QUERIES_WITHOUT_BOUNDS", min_queries)
    left = generate_words(300, 4, (4, 8), "abcdefg")
    right = generate_words(6000, 5, (5, 7), "abcdefg")
    rows, distances = netjoin.join(left, right, metric="levenshtein", k=2, shard_rows=5000).to_arrays()
    table = compute_edit_distances(left, right)
    np.testing.assert_array_equal(rows, np.argsort(table, kind="stable")[:, :2])
    np.testing.assert_array_equal(distances, np.sort(table)[:, :2])


@parametrize_encoding
@pytest.mark.parametrize("radius", [0, 1, 3])
def test_pigeonhole_filter_has_no_false_negatives(encoding, radius, monkeypatch):
    monkeypatch.setattr(bit_parallel, "_MIN_QUERIES_PER_SEGMENT", 1)
    monkeypatch.setattr(bit_parallel, "_POINTS_PER_CANDIDATE", 40)
    rng = np.random.default_rng(radius)
    if encoding == "words":
        originals = generate_words(150, 6, (1, 40)) + ["the same start " + end for end in generate_words(60, 7, (3, 9))]
        texts = [add_typos(text, edits, rng) for text in originals for edits in (0, 1, 2, 3)]
        metric = "levenshtein"
        column = pa.array(texts)
        table = compute_edit_distances(texts, texts)
    else:
        rows = np.repeat(rng.integers(0, 2, (200, 72), np.uint8), 4, axis=0)
        rows[:200, :40] = 0  # these rows overflow a bucket, so they fall back to the block scan
        rows ^= rng.random(rows.shape) < 0.015
        column = to_binary_column(np.packbits(rows, axis=1)) if encoding == "bits" else pa.array(rows.tolist())
        metric = "hamming"
        table = compute_hamming_distances(rows, rows)
    result = netjoin.join(pa.table({"x": column}), on="x", metric=metric, radius=radius)
    assert_exact(result, table, radius=radius, eligible=~np.eye(len(table), dtype=bool))
    assert result.report["work"]["distances_scored"] < table.size / 2


def test_dedup_keeps_the_first_of_similar_names():
    names = ["Lisbon", "Lisboa", "Porto", "Lisbon", "Oporto", "Porta"]
    groups = netjoin.dedup(names, metric="levenshtein", radius=1).to_arrow()["group"]
    assert groups.to_pylist() == [0, 0, 2, 0, 4, 2]


@pytest.mark.parametrize("byte_count", [1, 8, 33, 256])
def test_bits_of_any_width_and_density(byte_count):
    rng = np.random.default_rng(byte_count)
    bits = rng.random((700, 8 * byte_count)) < np.append([0, 1], rng.random(698))[:, None]
    result = netjoin.join(pa.table({"x": to_binary_column(np.packbits(bits, axis=1))}), on="x", metric="hamming", k=3)
    assert_exact(result, compute_hamming_distances(bits, bits), k=3, eligible=~np.eye(700, dtype=bool))


def test_integer_hashes_are_compared_by_bits():
    result = netjoin.join(np.array([-1, 0]), np.array([0, 7, -2]), metric="hamming", k=3)
    assert result.to_arrays().distances.tolist() == [[1, 61, 64], [0, 3, 63]]


def test_positions_are_compared_by_exact_value():
    def join_distances(left, right):
        return netjoin.join(left, right, metric="hamming", k=len(right)).to_arrays().distances[0].tolist()

    large_values = np.array([[2**62 + 1, -1, 5], [2**62 + 2, -1, 5], [2**62, 0, 6]])
    assert join_distances(large_values[:1], large_values) == [0, 1, 3]
    assert join_distances(large_values[:1], np.array([[2**62 + 1, 2**64 - 1, 5]], np.uint64)) == [1]
    assert join_distances(large_values[2:], np.array([[2.0**62, -0.0, 6], [2.0**62, 0.5, 6]])) == [0, 1]
    assert join_distances(["karolin"], ["kathrin", "kerstin", "karolin"]) == [0, 3, 3]
    with pytest.raises(netjoin.NetjoinError, match="row 0: NaN at position 1"):
        join_distances(np.array([[1, np.nan, 3]]), large_values)
