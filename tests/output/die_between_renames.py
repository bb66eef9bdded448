"""Script: overwrite the result in argv[1], with work_dir argv[2], and exit with status 9 after the first rename."""

import os
import sys
from pathlib import Path
from unittest import mock

from netjoin.output import create_join_schema, open_destination

rename = os.rename


def rename_and_exit(source, target):
    rename(source, target)
    os._exit(9)


with open_destination(sys.argv[1], [], True, sys.argv[2]) as destination:
    Path(destination.scratch_directory, "shard").touch()
    with mock.patch.object(os, "rename", rename_and_exit):
        destination.publish_result(create_join_schema([], []), {})
