"""Checks that prevent a job from replacing anything except an earlier result."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

from netjoin.common import files
from netjoin.common.uris import get_address, is_uri, redact
from netjoin.errors import OutputError


def check_no_overlap(out: str, state_directory: str, scratch_directory: str, input_paths: Sequence[str]) -> None:
    """Raise OutputError if `out` overlaps an input or the scratch directory. Only inputs may contain symlinks."""
    for input_path in input_paths:
        for path in _resolve_input_path(input_path):
            if is_within(path, out) or is_within(out, path) or is_within(path, state_directory):
                raise OutputError(
                    f"`out` ({redact(out)}) overlaps the input {redact(input_path)}. "
                    "Choose a directory outside the inputs."
                )
    if is_within(scratch_directory, out):
        raise OutputError(f"`work_dir` is inside `out` ({redact(out)}). Choose a directory outside it.")


def _resolve_input_path(path: str) -> set[str]:
    """Return the real path of an input and, if it is a symlink, that of the link itself."""
    if is_uri(path):
        return {path}
    return {os.path.realpath(path), os.path.join(os.path.realpath(Path(path).parent), Path(path).name)}


def check_renamable(out: str) -> None:
    if is_within(os.getcwd(), out) or os.path.ismount(out):
        raise OutputError(
            f"`out` ({out}) is a mount point or contains the working directory, so it cannot be replaced. "
            "Choose a new directory inside it."
        )


def check_directory_or_absent(path: str) -> None:
    if os.path.lexists(path) and (not os.path.isdir(path) or os.path.islink(path)):
        raise OutputError(f"{path} is a file or a symlink, not a directory. Move it, or choose another `out`.")


def check_no_foreign_files(directory: str, is_netjoin_file: Callable[[str], object]) -> None:
    """Raise OutputError unless `is_netjoin_file` accepts the name of every entry of `directory`."""
    if foreign_names := sorted(name for name in files.list_directory(directory) if not is_netjoin_file(name)):
        raise OutputError(
            f"{redact(directory)} holds files that netjoin did not write, such as {foreign_names[0]}, and `overwrite` "
            "never deletes those. Move them, or choose another `out`."
        )


def is_within(path: str, directory: str) -> bool:
    """Return True if `path` is `directory` or one of its descendants."""
    if is_uri(path) or is_uri(directory):
        path, directory = (unquote(get_address(location)) for location in (path, directory))
        return f"{path}/".startswith(f"{directory}/")
    if not os.path.exists(directory):
        return Path(path).is_relative_to(directory)
    # Comparing inodes instead of names also handles bind mounts and case-insensitive file systems.
    return any(ancestor.exists() and ancestor.samefile(directory) for ancestor in (Path(path), *Path(path).parents))
