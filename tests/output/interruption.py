"""Simulated Ctrl-C at the start of a stage."""

from contextlib import contextmanager
from unittest import mock

import pytest

from netjoin.checkpoint import Journal


@contextmanager
def expect_interrupt_before(interrupted_stage):
    """Raise KeyboardInterrupt when a resumable job reaches `interrupted_stage`, and assert that one does."""
    map_tasks = Journal.map

    def map_or_interrupt(journal, stage, function, specs):
        if stage == interrupted_stage:
            raise KeyboardInterrupt
        return map_tasks(journal, stage, function, specs)

    with mock.patch.object(Journal, "map", map_or_interrupt), pytest.raises(KeyboardInterrupt):
        yield
