"""The commit log of a Spark Structured Streaming file sink.

A failed or repeated micro-batch leaves files in the directory that the log does not list. Spark does not read them.
"""

import json
import re
from urllib.parse import unquote

from pyarrow.fs import FileSelector

from netjoin.common.uris import join_path, resolve_filesystem

LOG_DIRECTORY = "_spark_metadata"
_LOG_FILE = re.compile(r"(?P<batch_id>[0-9]+)(?P<compact>\.compact)?")
_LOG_VERSION = b"v1"


def read_committed_names(directory: str) -> set[str]:
    """Return the base names of the committed files. Raises ValueError if the log is malformed.

    The log has absolute paths, which a copy of the directory invalidates. The base names contain a UUID.
    """
    filesystem, log_path = resolve_filesystem(join_path(directory, LOG_DIRECTORY))
    log_files = sorted(
        (int(match["batch_id"]), bool(match["compact"]), info.path)
        for info in filesystem.get_file_info(FileSelector(log_path))
        if (match := _LOG_FILE.fullmatch(info.base_name))
    )
    # A compact file has the entries of all earlier batches, except those that have expired.
    start = max((index for index, (_, is_compact, _) in enumerate(log_files) if is_compact), default=0)
    names: set[str] = set()
    for _, _, path in log_files[start:]:
        with filesystem.open_input_stream(path) as stream:
            lines = stream.read().splitlines()
        try:
            if lines[0] != _LOG_VERSION:
                raise ValueError(f"its version is {lines[0][:20]!r}, not {_LOG_VERSION!r}")
            names.update(unquote(json.loads(line)["path"].rpartition("/")[2]) for line in lines[1:] if line)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"the Spark streaming log {path} is malformed ({error}). Restore it, or remove {LOG_DIRECTORY} to "
                "read all files, including uncommitted ones."
            ) from error
    return names
