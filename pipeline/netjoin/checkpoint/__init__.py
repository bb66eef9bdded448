"""Checkpointing: resume a job from the tasks that an earlier run of it completed."""

from netjoin.checkpoint.environment import resolve_environment
from netjoin.checkpoint.identity import JobIdentity, compute_job_identity, is_already_published, record_unfinished_job
from netjoin.checkpoint.journal import Journal

__all__ = [
    "JobIdentity",
    "Journal",
    "compute_job_identity",
    "is_already_published",
    "record_unfinished_job",
    "resolve_environment",
]
