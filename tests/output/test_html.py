"""The report page, as a browser shows it, and the tables that a notebook shows."""

import json
import os
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

import netjoin
from netjoin.cli import main
from netjoin.output import create_join_schema, write_part
from netjoin.output.html.distances import compute_histogram
from netjoin.output.manifest import write_manifest
from netjoin.output.result import Result
from support import datasets

MARKUP = "<img src=x onerror=alert(1)>{{7*7}}$a$&amp;"
ROWS = datasets.create_rows(datasets.generate_gaussian, 400, 2)
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (executable := os.environ.get("NETJOIN_CHROMIUM") or shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH, or NETJOIN_CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)


@pytest.fixture
def tab(browser):
    tab = browser.new_page()
    yield tab
    tab.close()


@pytest.fixture
def run_report(tmp_path, monkeypatch, capsys):
    """Return a function that runs `netjoin report`, in a directory that holds the result "out"."""
    monkeypatch.chdir(tmp_path)
    netjoin.join(ROWS, k=3, out="out")

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["report", *arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_command


def read_cells(tab, table):
    return [row.locator("th, td").all_inner_texts() for row in tab.locator(f"{table} tr").all()]


def test_the_page_shows_every_part_of_the_report_and_fetches_nothing(run_report, tab, tmp_path):
    rows = np.concatenate([ROWS, [[np.nan, 0]] * 2])
    result = netjoin.join(rows, k=3, radius=0.3, on_invalid="skip", shard_rows=60, out="out", overwrite=True)
    status, output, _ = run_report("out")
    page = tmp_path / "_out.report.html"
    work = result.report["work"]
    requests = []
    assert status == 0 and str(page) in output
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(page.as_uri())
    assert requests == [page.as_uri()]
    assert read_cells(tab, "#guarantee")[:2] == [
        ["Guarantee", "exact"],
        ["Audit", f"Passed, {result.report['audit']['text']}"],
    ]
    assert [row[1] for row in read_cells(tab, "#work")[:2]] == [
        f"{work[f'shard_pairs_{state}']:,}" for state in ("run", "skipped")
    ]
    assert [row[0] for row in read_cells(tab, "#stages")] == list(result.report["stages"])
    (reason,) = set(result.rejects["reason"].to_pylist())
    assert read_cells(tab, "#rejects")[1] == ["left", "2", "400", reason] and "NaN" in reason
    assert f"{result.report['plan']['measures']['skew']:.1f} times the mean" in tab.inner_text("#skew")
    matches = np.bincount((result.to_arrays().rows[:400] >= 0).sum(axis=1))
    assert [int(row[1]) for row in read_cells(tab, "#skew")] == [*matches[:2], matches[2:].sum()]
    counts = [int(text.split(": ")[1]) for text in tab.locator("#pairs title").all_text_contents()]
    heights = [bar.bounding_box()["height"] for bar in tab.locator("#pairs rect").all()]
    assert sum(counts) == len(result) and np.corrcoef(counts, heights)[0, 1] > 0.999
    tab.set_viewport_size({"width": 420, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 420


def test_a_listed_radius_gives_the_listed_counts(tab):
    tab.set_content(netjoin.join(ROWS, k=3).to_html())
    radius_table = read_cells(tab, "#radii")[1:-1]
    assert len(radius_table) >= 5
    for radius, pairs, _, matched, _ in radius_table[::2]:
        rows = netjoin.join(ROWS, k=3, radius=radius).report["rows"]
        assert (f"{rows['pairs']:,}", str(400 - rows["unmatched"])) == (pairs, matched)


def test_names_paths_and_values_are_escaped(run_report, tab, tmp_path):
    pq.write_table(pa.table({MARKUP: list(ROWS), f"{MARKUP}2": [MARKUP] * 400}), f"{MARKUP}.parquet")
    result = netjoin.join(f"{MARKUP}.parquet", on=MARKUP, columns=[f"{MARKUP}2"], out=MARKUP)
    assert run_report(MARKUP)[0] == 0
    tab.goto((tmp_path / f"_{MARKUP.replace('=', '%3D')}.report.html").as_uri())
    properties = dict(read_cells(tab, "#job"))
    assert (properties["left"], json.loads(properties["on"])) == (str(tmp_path / f"{MARKUP}.parquet"), [MARKUP])
    assert tab.title().endswith(MARKUP) and not tab.locator("img").count()
    tab.set_content(result._repr_html_())
    header, *rows = read_cells(tab, "table")
    assert (header, len(rows), rows[0][-1]) == (result.schema.names, 10, MARKUP)
    assert "The first 10 of 400 rows" in tab.inner_text("div") and not tab.locator("img").count()


def test_a_plan_is_rendered_as_a_table(tab):
    plan = netjoin.plan(ROWS, k=3)
    tab.set_content(plan._repr_html_())
    assert read_cells(tab, "table") == [line.split(None, 1) for line in str(plan).splitlines()]


@pytest.mark.parametrize(
    ("run_job", "distance_count"),
    [
        (lambda: netjoin.join(ROWS, ROWS[:0]), None),
        (lambda: netjoin.join(ROWS, ROWS + 99, radius=1, how="left"), None),
        (lambda: netjoin.join(ROWS, radius=0.1, how="anti"), None),
        (lambda: netjoin.join(ROWS, np.concatenate([ROWS[:7], ROWS + 99]), radius=0, how="left"), 7),
        (lambda: netjoin.join(ROWS, metric="dot", k=2), 800),
        (lambda: netjoin.dedup(np.concatenate([ROWS, ROWS[:9]]), radius=0), 9),
    ],
)
def test_every_type_of_result_has_a_page_and_a_table(run_job, distance_count):
    result = run_job()
    histogram = compute_histogram(result)
    assert (histogram and histogram.pair_counts.sum()) == distance_count
    assert ("holds no distances" in result.to_html()) == (distance_count is None)
    assert all(f"<th>{name}</th>" in result._repr_html_() for name in result.schema.names)


def test_a_table_shows_timestamps_outside_the_range_of_datetime():
    times = pa.array([2**62, None], pa.timestamp("ms"))
    assert "<td>null</td>" in netjoin.join(pa.table({"v": list(ROWS[:2]), "t": times}), columns=["t"])._repr_html_()


def create_pairs(distances):
    rows = np.arange(len(distances))
    return pa.table([rows, rows, np.ones(len(rows), np.int32), distances], schema=create_join_schema([], []))


@given(st.lists(st.floats(-1e300, 1e300) | st.floats(0, 1) | st.integers(0, 9).map(float), min_size=1, max_size=90))
def test_counts_are_exact_for_any_distances(distances):
    table = create_pairs(np.array(distances))
    histogram = compute_histogram(
        Result.from_tables(table.schema, [table[:2], table[2:]], {"options": {"dedup": None}})
    )
    assert 1 <= len(histogram.edges) <= 64
    assert histogram.pair_counts.cumsum().tolist() == [
        sum(distance <= edge for distance in distances) for edge in [*histogram.edges, np.inf]
    ]


def test_a_large_result_is_read_in_batches(tmp_path):
    table = create_pairs(np.random.default_rng(0).random(4_000_000))
    write_part(str(tmp_path), 0, table)
    write_manifest(str(tmp_path), table.schema, {"options": {"dedup": None}})
    result = netjoin.open(tmp_path)
    initial_bytes = pa.total_allocated_bytes()
    assert max(pa.total_allocated_bytes() for _ in result.to_batches(["distance"])) - initial_bytes < 10e6
    tracemalloc.start()
    histogram = compute_histogram(result)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert histogram.pair_counts.sum() == len(table) and peak_bytes < 10e6


def test_the_page_is_written_neither_into_a_result_nor_over_another_file(run_report, tmp_path):
    netjoin.join(ROWS, out="other")
    os.symlink("out", "link")
    (tmp_path / "notes.html").write_text("user data")
    original_paths = sorted(tmp_path.rglob("*"))
    for path in ("out/a.html", "link/a.html", "out", "other/a.html", "notes.html", "absent/a.html"):
        status, _, error = run_report("out", "--page", path)
        assert status == 2 and error.count("\n") == 1
    assert sorted(tmp_path.rglob("*")) == original_paths and (tmp_path / "notes.html").read_text() == "user data"
    assert run_report("out", "--page", "a.html")[0] == run_report("out/", "--page", "a.html")[0] == 0


def test_the_report_is_printed_even_where_no_page_can_be_written(run_report, tmp_path):
    (tmp_path / "_out.report.html").mkdir()
    status, output, error = run_report("out")
    assert status == 0 and "pairs: 1200" in output and "wrote no page" in error


def test_json_writes_no_page(run_report):
    assert json.loads(run_report("out", "--json")[1]) == netjoin.open("out").report
    assert os.listdir() == ["out"]


def test_a_result_that_was_moved_without_its_rejects_reports_them_missing(tmp_path):
    netjoin.join(np.concatenate([ROWS, [[np.inf, 0]]]), on_invalid="skip", out=tmp_path / "a")
    assert "_b.rejects.parquet is missing" in netjoin.open((tmp_path / "a").rename(tmp_path / "b")).to_html()
