"""Access to the archive of indexes and results that netjoin 0.3.0 wrote."""

import tarfile

from fixtures.write_format_1 import ARCHIVE


def extract_case(name, directory):
    """Extract one of `CASES` into `directory`, and return its path."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, [member for member in archive if member.name.startswith(f"{name}/")])
    return directory / name
