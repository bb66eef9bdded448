"""Index format 1, which netjoin 0.3.0 wrote. Its data files are valid in format 2, so only the catalog is migrated."""

from typing import Any

VERSION = 1


def migrate_catalog(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a format 1 catalog with the keys that format 2 requires, all null."""
    return stored | {
        "space": {"bytecode": None} | stored["space"],
        "vectors": {"crs": None} | stored["vectors"],
        "partition": stored["partition"] and {"function_version": None} | stored["partition"],
    }
