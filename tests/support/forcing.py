"""Overriding a job's resources, so that a small job takes the code paths of a large one."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from netjoin.driver import lifecycle


@contextmanager
def force_resources(**changes):
    """Apply `changes`, such as in_memory=False, to the resources of every job. Yields the patched function."""
    choose_resources = lifecycle.choose_resources

    def choose_changed_resources(*arguments, **keywords):
        return replace(choose_resources(*arguments, **keywords), **changes)

    with mock.patch.object(lifecycle, "choose_resources", choose_changed_resources):
        yield choose_changed_resources


def force_low_memory():
    """Run on disk, with memory for few pairs and no broadcast columns."""
    return force_resources(in_memory=False, task_bytes=40_000, cache_bytes=100)
