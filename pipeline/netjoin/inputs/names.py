"""Match column names whose letter case differs."""

from collections.abc import Collection


def match_name(name: str, candidates: Collection[str]) -> str:
    """Return the only candidate that equals `name` apart from case. If there are none or several, return `name`."""
    matches = [candidate for candidate in candidates if candidate.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else name
