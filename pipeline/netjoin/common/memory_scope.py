"""The scope of `memory_limit`."""

from contextvars import ContextVar

# The command's limit covers the entire process. A library call's limit covers only what the job allocates.
LIMIT_COVERS_PROCESS = ContextVar("limit_covers_process", default=False)
