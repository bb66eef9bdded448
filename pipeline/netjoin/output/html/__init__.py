"""HTML output: notebook tables and the report page. The templates escape every value."""

import functools
from typing import Any

import jinja2


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _format_number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _format_number, "percent": "{:.1%}".format}
    return environment


def render_template(template: str, **values: Any) -> str:
    # A file name need not be valid UTF-8.
    return _get_environment().get_template(template).render(values).encode(errors="backslashreplace").decode()
