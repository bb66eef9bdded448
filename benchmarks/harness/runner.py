"""Filter and run a suite's cases, print their rows as Markdown, and save them as JSON."""

import sys
import traceback
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from time import monotonic

from benchmarks.harness.case import Case, Row
from benchmarks.harness.json_store import JsonStore
from benchmarks.harness.machine import describe_machine


class MarkdownPrinter:
    """Starts a new table whenever the columns change."""

    def __init__(self) -> None:
        self.columns: list[str] = []

    def print_row(self, cells: dict[str, str]) -> None:
        lines = [cells.values()]
        if list(cells) != self.columns:
            self.columns = list(cells)
            lines = [self.columns, ["---"] * len(cells), *lines]
            print()
        for line in lines:
            print(f"| {' | '.join(line)} |", flush=True)


def generate_rows(case: Case) -> Iterator[Row]:
    """An exception becomes a failed row, so that the remaining cases still run."""
    try:
        yield from case.run()
    except Exception as error:
        traceback.print_exc()
        yield Row({"error": f"**{type(error).__name__}**"}, failed=True)


def run_cases(cases: Iterable[Case], options: Namespace) -> bool:
    """Return whether a case matched `options.only` and none failed.

    `cases` is consumed lazily, so a suite's generator can hold resources around its cases and plot after the last.
    """
    results = JsonStore(options.output_directory / f"{options.suite}.json")
    printer, deadline = MarkdownPrinter(), monotonic() + options.time_budget
    matched, failed = False, False
    for case in cases:
        if not options.only.search(case.name):
            continue
        if not matched and not options.list:
            print(f"# {options.suite}: {describe_machine()}\n\n~ marks a time that is extrapolated from fewer rows.")
        matched = True
        saved_rows = [Row(**row) for row in results.get(case.name).get("rows", [])]
        reuse = options.resume and saved_rows and not any(row.failed for row in saved_rows)
        if options.list:
            print(case.name)
        elif reuse or monotonic() < deadline:
            rows = []
            for row in saved_rows if reuse else generate_rows(case):
                printer.print_row({"case": case.name} | row.cells)
                rows.append(asdict(row))
                failed |= row.failed
            if not reuse:
                results.update(case.name, {"machine": describe_machine(), "rows": rows})
    if not matched:
        print(f"No case matches --only {options.only.pattern!r}. --list prints the names.", file=sys.stderr)
    return matched and not failed
