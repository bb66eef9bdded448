"""Script: create a temporary directory in argv[1], and check that it survives the exit of a forked process."""

import os
import sys

from netjoin.output import create_temporary_directory

directory = create_temporary_directory(sys.argv[1])
if os.fork():
    os.wait()
    assert os.path.exists(directory.path)
