"""The unit that a suite declares, and the table rows that it produces."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Row:
    """One table row. `cells` maps column headings to text; `details` is only saved, in the JSON results.

    `failed` makes the exit status 1. It marks a wrong or missing result, not a missed speed target.
    """

    cells: dict[str, str]
    details: dict[str, Any] = field(default_factory=dict)
    failed: bool = False


class Case:
    """A named, deferred call of `function`, which yields rows. Loading data belongs in that call."""

    def __init__(self, name: str, function: Callable[..., Iterable[Row]], /, *args: Any, **kwargs: Any) -> None:
        self.name = name
        self.run = partial(function, *args, **kwargs)
