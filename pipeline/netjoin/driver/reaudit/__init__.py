"""`netjoin.audit`: read a finished result's inputs again, and audit a sample of any size."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from netjoin.driver.reaudit.join_types import ResultAuditor
from netjoin.execution.blas import limit_blas_threads
from netjoin.execution.threads import ThreadExecutor
from netjoin.output import create_temporary_directory
from netjoin.output.result import Result
from netjoin.planning.resources import choose_resources
from netjoin.request.request import Request
from netjoin.stages.audit.verdict import AuditReport, create_empty_report
from netjoin.stages.read.key_encoding import KeyEncoding, encode_keys
from netjoin.stages.read.read import read_inputs
from netjoin.storage import MemoryStore, ParquetStore, Store
from netjoin.storage.chunks import gather_by_index


def audit_result(result: Result, request: Request, sample_size: int, rng: np.random.Generator) -> AuditReport:
    """Compare `sample_size` random left rows of `result` with a brute force over the inputs of `request`."""
    executor = ThreadExecutor(None)  # the inputs may be in this process
    read_request = replace(request, options=replace(request.options, k=1, shard_rows=None))
    resources = choose_resources(read_request, executor, None, resumable=False)
    with ExitStack() as stack:
        stack.enter_context(limit_blas_threads())
        store: Store = MemoryStore()
        if not resources.in_memory:
            directory = create_temporary_directory(None)
            stack.callback(directory.remove)
            store = ParquetStore(directory.path, resources.cache_bytes)
        chunks, _ = read_inputs(executor, store, request, resources)
        left, right = encode_keys(executor, store, KeyEncoding.from_request(request), chunks).values()
        left_row_count = sum(chunk.row_count for chunk in left)
        if not (left_row_count and any(chunk.row_count for chunk in right)):
            return create_empty_report()
        indices = np.sort(rng.choice(left_row_count, min(sample_size, left_row_count), replace=False))
        points = gather_by_index(executor, store, left, indices)
        return ResultAuditor(executor, store, request, left, right, result.parts).audit_rows(points)
