"""The command respells options as flags, leaves user text unchanged, and escapes control characters."""

import ast
import logging
import re
import shlex
from pathlib import Path
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import netjoin
import netjoin_workers
from netjoin.cli import main
from netjoin.cli.commands import commands
from netjoin.cli.spelling import OptionSpeller

ESCAPE_SEQUENCE = "\x1b]0;title\x07\x9b2J"


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs the command, and returns its exit status and its stdout followed by its stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(arguments)
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_command


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("join", 'Skip them with on_invalid="skip".', "Skip them with --on-invalid skip."),
        ("join", 'Pass `on_invalid="skip"`, or not.', "Pass --on-invalid skip, or not."),
        ("join", 'Set `metric` to "haversine" for metres.', "Set --metric haversine for metres."),
        ("join", "Pass metric='hamming(encoding=\"hex\")'.", "Pass --metric 'hamming(encoding=\"hex\")'."),
        ("join", "Raise `memory_limit` to 9MB, or lower `k`.", "Raise --memory-limit to 9MB, or lower -k."),
        ("join", "The input's `filters` (the workers' `seed`)", "The input's --filter (the workers' --seed)"),
        ("join", 'Pass right_on=["b c", "a"].', "Pass --right-on 'b c,a'."),
        ("plan", "With recall=0.95 or progress=False", "With --recall 0.95 or --no-progress"),
        ("dedup", '`dedup` takes keep=("max", "day").', "`dedup` takes --keep max:day."),
        ("audit", "Pass it as `left`, or set `overwrite`.", "Pass it as --left, or set --overwrite."),
        ("index remove", "`rows` are as in `right_row`.", "ROWS are as in `right_row`."),
    ],
)
def test_references_to_options_are_respelled(command, message, expected):
    assert OptionSpeller(commands, command.split()).respell(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "Column 'a `on` b' or \"it's `k` too\" or 'x metric=\"dot\" y' is missing.",
        "Cannot read /data/k=1/on=2 or k=1/part.parquet.",
        "Write lsh(tables=2, seed=1).",
        "`seed` of lsh is -1.",
        "Cannot read /data/my `out` dir/part.parquet.",
    ],
)
def test_other_text_is_unchanged(message):
    assert OptionSpeller(commands, ["join", "my `out` dir"]).respell(message) == message


def find_source_messages():
    """Yield each string literal in the source, except docstrings, with a placeholder for each interpolated value."""
    for package in (netjoin, netjoin_workers):
        for path in Path(package.__path__[0]).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            parents = (node for node in nodes if isinstance(node, ast.Expr | ast.JoinedStr))
            skipped = {child for node in parents for child in ast.iter_child_nodes(node)}
            for node in set(nodes) - skipped:
                if isinstance(node, ast.JoinedStr):
                    yield "".join(part.value if isinstance(part, ast.Constant) else "value" for part in node.values)
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield node.value


def test_no_message_in_the_source_keeps_a_python_option():
    names = "|".join(parameter.name for name in ("join", "dedup") for parameter in commands.commands[name].params)
    reference = re.compile(rf"`({names})[`=]|(?<!\S)({names})=[\w\"'\[(]")
    messages = [message for message in find_source_messages() if reference.search(message)]
    respelled = map(OptionSpeller(commands, ["join"]).respell, messages)
    assert len(messages) > 50
    assert [message for message in respelled if reference.search(re.sub(r"\w\(.*?\)", "", message))] == []


@pytest.mark.parametrize(
    ("columns", "arguments", "advice"),
    [
        ({"a": [1.0, None, 2.0]}, "--on a", "--on-invalid skip"),
        ({"lat": [1.0, 2.0], "lon": [3.0, 4.0]}, "--on lat,lon", "--metric haversine"),
        ({"ra": [1.0, 2.0], "dec": [3.0, 4.0]}, "--on dec,ra --metric angular --radius 5deg", "--on ra,dec"),
    ],
)
def test_advice_works_when_it_is_pasted(run_command, columns, arguments, advice):
    pq.write_table(pa.table(columns), "data.parquet")
    command_line = f"join data.parquet --out out {arguments}"
    status, output = run_command(*shlex.split(command_line))
    assert status == 2
    assert advice in output
    assert run_command(*shlex.split(f"{command_line} {advice}"))[0] == 0


@pytest.mark.parametrize("name", ["`metric`", 'on_invalid="skip"', "k=1", "it's `on` time"])
@pytest.mark.parametrize("arguments", ["--on missing", "--on a --by missing", "--on a --columns missing"])
def test_a_listed_column_keeps_its_name(run_command, name, arguments):
    pq.write_table(pa.table({"a": [1.0, 2.0], name: [1, 2], "z": [1, 2]}), "data.parquet")
    status, output = run_command("join", "data.parquet", "--out", "out", *arguments.split())
    assert status == 2
    assert name in output


def test_an_eof_error_is_not_an_interrupt(monkeypatch):
    monkeypatch.setattr(netjoin, "join", Mock(side_effect=EOFError("truncated")))
    with pytest.raises(EOFError, match="truncated"):
        main(["join", "data.parquet", "--out", "out"])


def test_no_command_prints_a_control_character(run_command):
    data, out, index = (f"{name}{ESCAPE_SEQUENCE}" for name in ("data", "out", "index"))
    pq.write_table(pa.table({"a": [1.0, 2.0], ESCAPE_SEQUENCE: [1, 2]}), data)
    for arguments in [
        ("join", data, "--out", out, "--on", "missing"),
        ("join", f"missing{ESCAPE_SEQUENCE}", "--out", out),
        ("join", data, "--out", out, f"--{ESCAPE_SEQUENCE}"),
        ("join", data, "--out", out, "--on", "a", "--columns", "all", "--json"),
        ("report", out),
        ("index", "build", data, index, "--on", "a", "--columns", "all"),
        ("index", "info", index),
    ]:
        output = run_command(*arguments)[1]
        assert "title" in output, arguments
        assert output.replace("\n", "").isprintable(), arguments
    for opened in (netjoin.open(out), netjoin.Index.open(index)):
        assert "title" in repr(opened)
        assert repr(opened).isprintable()


def test_errors_and_log_records_are_escaped(caplog):
    with pytest.raises(netjoin.NetjoinError) as error:
        netjoin.join(f"missing{ESCAPE_SEQUENCE}\r\n\u202e.parquet")
    logging.getLogger("netjoin").warning("%s", f"100% {ESCAPE_SEQUENCE} é")
    assert r"missing\x1b]0;title\x07\x9b2J\r\n\u202e.parquet" in str(error.value)
    assert caplog.messages == [r"100% \x1b]0;title\x07\x9b2J é"]
