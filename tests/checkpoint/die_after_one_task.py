"""Script: run a job of `JOBS`, and kill this process after the first task of a stage."""

import os
import signal
import sys
from pathlib import Path
from unittest import mock

from netjoin.execution.threads import ThreadExecutor
from support.jobs import JOBS

job_name, fatal_stage, input_directory, out = sys.argv[1:]
map_tasks = ThreadExecutor.map


def map_or_die(executor, stage, function, specs):
    if stage == fatal_stage:
        function(specs[0])
        os.kill(os.getpid(), signal.SIGKILL)
    return map_tasks(executor, stage, function, specs)


with mock.patch.object(ThreadExecutor, "map", map_or_die):
    JOBS[job_name].run(Path(input_directory), out=out)
