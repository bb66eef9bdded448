"""The manual's examples run, its links resolve, and it lists every page, plug-in and option."""

import inspect
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import click
import pytest

import netjoin
from netjoin.cli import main
from netjoin.cli.commands import commands
from netjoin.cli.demo import write_samples
from netjoin_workers.methods import METHODS
from netjoin_workers.spaces import SPACES

ROOT = Path(__file__).parents[2]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for pattern in ("README.md", "CHANGELOG.md", "docs/**/*.md", "benchmarks/README.md", "notebooks/README.md")
    for page in sorted(ROOT.glob(pattern))
}
RECIPES = [name for name in PAGES if name.startswith(("docs/getting-started.md", "docs/guides/"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")


def iter_links(name: str) -> Iterator[tuple[Path, str]]:
    """Yield the target and the anchor of each relative link in the page `name`."""
    page = ROOT / name
    for path, anchor in RELATIVE_LINK.findall(CODE_BLOCK.sub("", PAGES[name])):
        yield (page.parent / path if path else page).resolve(), anchor


def list_anchors(page: Path) -> list[str]:
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def iter_commands(group: click.Group, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    """Yield each subcommand of `group`, recursively, with its full name."""
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from iter_commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if name in RECIPES or "```python" in text])
def test_examples_run(name, tmp_path, monkeypatch):
    """Run a page beside the demo's files. Only recipes' commands run: the others install netjoin or are synopses."""
    monkeypatch.chdir(tmp_path)
    write_samples(tmp_path)
    namespace = {"__name__": "example"}
    blocks = CODE_BLOCK.findall(PAGES[name])
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(compile(code, name, "exec"), namespace)
        elif language == "sh" and name in RECIPES:
            for command_line in code.splitlines():
                with pytest.raises(SystemExit, match=r"^0$"):
                    main(shlex.split(command_line)[1:])


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    for target, anchor in iter_links(name):
        assert target.exists(), target
        if anchor:
            assert anchor in list_anchors(target), target


def test_every_page_is_listed():
    for contents, pattern in (("README.md", "docs/*.md"), ("docs/README.md", "docs/**/*.md")):
        listed_pages = {target for target, _ in iter_links(contents)} | {(ROOT / contents).resolve()}
        assert {page.resolve() for page in ROOT.glob(pattern)} - listed_pages == set()


@pytest.mark.parametrize(("registry", "page"), [(SPACES, "metrics"), (METHODS, "methods")], ids=["metrics", "methods"])
def test_every_plugin_is_in_the_reference(registry, page):
    names = list(registry.class_paths)
    assert [registry[name].name for name in names] == names
    assert [name for name in names if not re.search(f"`{name}[`(]", PAGES[f"docs/reference/{page}.md"])] == []


@pytest.mark.parametrize("function", [netjoin.join, netjoin.dedup], ids=["join", "dedup"])
def test_every_option_has_a_row_in_the_reference(function):
    sections = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## )", PAGES["docs/reference/api.md"], re.DOTALL | re.MULTILINE))
    first_cells = re.findall(r"^\|([^|]*)\|", sections["join"] + sections[function.__name__], re.MULTILINE)
    documented_options = set(re.findall(r"`(\w+)`", "".join(first_cells)))
    parameters = inspect.signature(function).parameters.values()
    options = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    assert options - documented_options == set()
    assert documented_options - options - set(inspect.signature(netjoin.join).parameters) == set()


def test_every_command_and_flag_is_in_the_reference():
    text = PAGES["docs/reference/command.md"]
    subcommands = dict(iter_commands(commands))
    assert [name for name in subcommands if f"`{name} " not in text] == []
    flags = {
        flag
        for command in (commands, *subcommands.values())
        for parameter in command.params
        if isinstance(parameter, click.Option)
        for flag in (*parameter.opts, *parameter.secondary_opts)
    }
    assert set(re.findall(r"[` ](--[a-z][a-z-]*|-k)\b", text)) == flags | {"--help"}
