"""Persistent results, peer parameters and peer timings."""

import json
from pathlib import Path
from typing import Any


class JsonStore:
    """A JSON object of objects, saved at every update so that an interrupted run loses nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, dict[str, Any]] = json.loads(path.read_text()) if path.exists() else {}

    def get(self, key: str) -> dict[str, Any]:
        return self.entries.get(key, {})

    def update(self, key: str, values: dict[str, Any]) -> None:
        self.entries[key] = self.get(key) | values
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.entries, indent=1) + "\n")
