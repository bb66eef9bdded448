"""The command's options, output, one-line errors and exit statuses."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import netjoin
from netjoin.cli import main
from netjoin.common.memory_scope import LIMIT_COVERS_PROCESS
from support import oracle

LEFT, RIGHT = np.random.default_rng(0).standard_normal((2, 80, 2))
JOIN_COMMAND = "join left.parquet right.parquet --out out"


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line beside two input files, and returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table({"v": list(LEFT), "x": LEFT[:, 0], "y": LEFT[:, 1]}), "left.parquet")
    pq.write_table(pa.table({"w": list(RIGHT), "label": range(80)}), "right.parquet")

    def run_main(command_line):
        with pytest.raises(SystemExit) as exit_info:
            main(command_line.split())
        return exit_info.value.code, *capsys.readouterr()

    return run_main


def test_join_forwards_its_options_and_prints_one_line(run_command):
    options = "--on x,y --right-on w --metric cosine -k 3 --columns x,label --shard-rows 20 --seed 1 --no-progress"
    status, stdout, stderr = run_command(f"{JOIN_COMMAND} {options}")
    assert (status, stderr, stdout.count("\n")) == (0, "", 1)
    assert stdout.startswith("240 pairs, 0 unmatched rows")
    table = pq.read_table("out")
    assert table.column_names[4:] == ["left_x", "right_label"]
    np.testing.assert_array_equal(table["right_label"], oracle.find_nearest(LEFT, RIGHT, 3, "cosine")[0].ravel())


@pytest.mark.parametrize(("option", "mode"), [("", "exact"), ("--eps 0.1", "eps"), ("--recall 0.9", "recall")])
def test_a_self_join_reports_and_passes_its_audit(run_command, option, mode):
    report = json.loads(run_command(f"join right.parquet --out out --columns all --json {option}")[1])
    assert (report["promise"]["mode"], report["options"]["self_join"]) == (mode, True)
    assert pq.read_table("out").column_names[4:] == ["left_w", "left_label", "right_w", "right_label"]
    assert json.loads(run_command("report out --json")[1]) == report
    assert "pairs: 80" in run_command("report out")[1]
    status, stdout, _ = run_command("audit out --sample 30 --json")
    assert (status, json.loads(stdout)["rows"]) == (0, 30)


@pytest.mark.parametrize(
    ("command_line", "expected_summary"),
    [
        ("join left.parquet empty.parquet", "0 pairs, 80 unmatched rows"),
        ("join empty.parquet right.parquet --how left", "0 pairs, 0 unmatched rows"),
        ("join left.parquet empty.parquet --how anti", "80 rows without a match, 0 with one"),
        ("dedup empty.parquet --radius 1", "0 rows kept, 0 dropped"),
    ],
)
def test_a_job_with_an_empty_side_has_a_report(run_command, command_line, expected_summary):
    pq.write_table(pq.read_table("right.parquet")[:0], "empty.parquet")
    status, summary, _ = run_command(f"{command_line} --out out")
    assert status == 0
    assert summary.startswith(expected_summary)
    assert run_command("report out")[1].endswith(summary)
    assert json.loads(run_command("report out --json")[1])["plan"] is None
    assert summary.strip() in repr(netjoin.open("out"))


def test_audit_fails_on_a_result_that_violates_its_guarantee(run_command):
    run_command(JOIN_COMMAND)
    pq.write_table(pa.table({"w": list(RIGHT[::-1])}), "other.parquet")
    assert run_command("audit out --left left.parquet --right right.parquet")[0] == 0
    assert run_command("audit out --left left.parquet --right other.parquet")[0] == 1


@pytest.mark.parametrize("command_line", ["", "index"])
def test_command_group_prints_its_help(run_command, command_line):
    status, stdout, _ = run_command(command_line)
    assert status == 0
    assert "\nCommands:\n" in stdout


def test_plan_writes_nothing(run_command):
    token = LIMIT_COVERS_PROCESS.set(True)  # the command's memory includes the interpreter's
    expected_plan = netjoin.plan("left.parquet", "right.parquet", k=2)
    LIMIT_COVERS_PROCESS.reset(token)
    assert run_command("plan left.parquet right.parquet -k 2") == (0, f"{expected_plan}\n", "")
    assert (
        json.loads(run_command("plan left.parquet right.parquet -k 2 --out out --json")[1]) == expected_plan.to_dict()
    )
    assert sorted(os.listdir()) == ["left.parquet", "right.parquet"]


def test_another_job_needs_overwrite(run_command):
    run_command(JOIN_COMMAND)
    status, _, stderr = run_command(f"{JOIN_COMMAND} -k 2")
    assert status == 2
    assert "overwrite" in stderr
    assert len(netjoin.open("out")) == 80
    assert run_command(f"{JOIN_COMMAND} -k 2 --overwrite")[1].startswith("160 pairs")


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("join missing.parquet --out out", "missing.parquet"),
        ("join left.parquet", "--out"),
        (f"{JOIN_COMMAND} --on nothing", "'nothing'"),
        (f"{JOIN_COMMAND} --on x --right-on w", "dimensions"),
        (f"{JOIN_COMMAND} -k 0", "k"),
        (f"{JOIN_COMMAND} -k many", "not a valid integer"),
        (f"{JOIN_COMMAND} --eps 0.1 --recall 0.9", "recall"),
        (f"{JOIN_COMMAND} --memory-limit plenty", "plenty"),
        (f"{JOIN_COMMAND} --cluster missing.yaml", "missing.yaml"),
        (f"{JOIN_COMMAND} --n-neighbors 3", "netjoin calls it -k."),
        (f"{JOIN_COMMAND} --left-on=v", "netjoin calls it --on; --right-on is for"),
        (f"{JOIN_COMMAND} --metrc dot", "--metric"),
        ("join left.parquet --out out --right-encoding cp1252", "need a RIGHT"),
        ("report out", "no finished result"),
        ("audit out", "no finished result"),
        ("merge", "No such command"),
    ],
)
def test_user_error_prints_one_line_and_exits_with_2(run_command, command_line, expected_text):
    status, stdout, stderr = run_command(command_line)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert expected_text in stderr
    assert sorted(os.listdir()) == ["left.parquet", "right.parquet"]


def test_interrupt_exits_with_130_and_leaves_no_files(run_command, monkeypatch):
    monkeypatch.setattr(pq, "write_table", Mock(side_effect=KeyboardInterrupt))
    status, _, stderr = run_command(JOIN_COMMAND)
    assert (status, stderr.strip()) == (130, "netjoin: Interrupted.")
    assert sorted(os.listdir()) == ["left.parquet", "right.parquet"]


def test_the_demo_runs_twice_and_prints_a_command_that_works(run_command):
    for _ in range(2):
        status, stdout, stderr = run_command("demo")
        assert (status, stderr) == (0, "")
    assert netjoin.audit("netjoin-demo/out")["text"] in stdout
    command_line = next(line for line in stdout.splitlines() if line.startswith("$ netjoin join"))
    assert run_command(command_line.removeprefix("$ netjoin"))[1].startswith("10,000 pairs")


def test_demo_does_not_overwrite_a_user_file(run_command):
    original_bytes = Path("right.parquet").rename("data.parquet").read_bytes()
    status, _, stderr = run_command("demo .")
    assert status == 2
    assert "data.parquet" in stderr
    assert Path("data.parquet").read_bytes() == original_bytes


def test_the_version_is_printed_without_loading_the_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "netjoin", "--version"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout == f"netjoin {version('netjoin')}\n"
    assert "numpy" not in process.stderr
