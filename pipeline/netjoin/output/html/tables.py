"""The notebook representations of a plan and a result."""

from collections.abc import Mapping

import pyarrow as pa

from netjoin.output.html import render_template, truncate_text
from netjoin.output.html.protocol import ReadableResult

_MAX_ROWS = 10
_MAX_CELL_LENGTH = 60


def _format_cell(value: pa.Scalar) -> str:
    if not value.is_valid:
        return "null"
    if pa.types.is_floating(value.type):
        return f"{value.as_py():.6g}"
    try:
        text = str(value.as_py())
    except ValueError, OverflowError:  # a timestamp outside the range of datetime
        text = pa.array([value], value.type).to_string(skip_new_lines=True)[1:-1]
    return truncate_text(text, _MAX_CELL_LENGTH)


def render_plan_table(properties: Mapping[str, str], warning: str | None) -> str:
    return render_template("notebook.html", title="netjoin.Plan", properties=properties, note=warning, header=None)


def render_result_table(result: ReadableResult) -> str:
    rows: list[tuple[str, ...]] = []
    for batch in result.to_batches():
        rows += zip(*(map(_format_cell, column) for column in batch[: _MAX_ROWS - len(rows)].columns), strict=True)
        if len(rows) == _MAX_ROWS:
            break
    truncation_note = f"The first {len(rows)} of {len(result):,} rows. " if len(rows) < len(result) else ""
    return render_template(
        "notebook.html",
        title=f"netjoin.Result in {result.path or 'memory'}",
        properties=None,
        note=truncation_note + result.summary(),
        header=result.schema.names,
        rows=rows,
    )
