"""Tasks that test_processors.py runs in a subprocess, under Numba's CPU overrides.

Imports are deferred, because the microkernel must be selected before any kernel is defined.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

from support import datasets


def emulate_vnni():
    """Select the VNNI microkernel, with its one instruction emulated in portable IR."""
    from llvmlite import ir

    from netjoin_workers.jit import cpu_features

    cpu_features.MICROKERNEL = cpu_features.VNNI
    from netjoin_workers.backends.cpu import microkernel

    def emit_vpdpbusd(builder, name, return_type, arguments):
        assert name == "llvm.x86.avx512.vpdpbusd.512"
        total, unsigned, signed = arguments
        byte_vector, int_vector = (ir.VectorType(ir.IntType(bits), 64) for bits in (8, 32))
        products = builder.mul(
            builder.zext(builder.bitcast(unsigned, byte_vector), int_vector),
            builder.sext(builder.bitcast(signed, byte_vector), int_vector),
        )
        for byte in range(4):
            total = builder.add(
                total, builder.shuffle_vector(products, products, return_type(list(range(byte, 64, 4))))
            )
        return total

    microkernel.call_function = emit_vpdpbusd


def run_joins():
    """Return the back end's name, the exact results by case, and the recall of an approximate join."""
    import netjoin

    exact_results = {}
    for generator in (
        datasets.generate_blobs,
        datasets.generate_distant_clusters,
        datasets.generate_sentinel_value,
        datasets.generate_duplicates,
        datasets.generate_heavy_tails,
    ):
        for metric in ("euclidean", "cosine"):
            rows = datasets.create_rows(generator, 1500, 70)
            result = netjoin.join(rows, k=5, metric=metric, shard_rows=600)
            exact_results[generator.__name__, metric] = result.to_arrays()
    result = netjoin.join(datasets.create_rows(datasets.generate_embeddings, 9000, 70), k=5, recall=0.9)
    return result.report["plan"]["tile"], exact_results, netjoin.audit(result, 2000)["recall"]


def write_shards(directory):
    import netjoin
    from netjoin.execution import open_executor
    from netjoin.planning.resources import choose_resources
    from netjoin.request.request import open_request
    from netjoin.stages.partition import partition_rows
    from netjoin.stages.plan.create_job import plan_job
    from netjoin.stages.read.read import read_inputs
    from netjoin.storage import ParquetStore

    options = netjoin.join.__kwdefaults__ | {"k": 5, "shard_rows": 600, "method": "scan"}
    request = open_request(datasets.create_rows(datasets.generate_blobs, 1500, 70), None, options)
    with open_executor(None, False) as executor:
        resources = choose_resources(request, executor, None, resumable=False)
        store = ParquetStore(directory, 1 << 30)
        chunks, _ = read_inputs(executor, store, request, resources)
        job = plan_job(executor, store, request, resources, "join", chunks)
        return job, partition_rows(executor, job, *chunks.values())


def search_shards(job, shards):
    from netjoin.execution import open_executor
    from netjoin.job.strategy import ExactKnn
    from netjoin.stages import certify
    from netjoin.stages.reduce.merge import reduce_candidates
    from netjoin.stages.search import local
    from netjoin_workers.methods.base import SearchParameters

    job.store.clear_cache()
    with open_executor(None, False) as executor:
        outputs = local.search_shards(executor, job, shards, ExactKnn(SearchParameters(0.5), forwards_queries=False))
        map_outputs, _ = certify.certify_shards(executor, job, outputs)
        _, matches = reduce_candidates(executor, job, map_outputs, np.arange(1500))
    return [column.reshape(-1, 5) for column in matches[1:]]


def compile_microkernel():
    """Return the microkernel's assembly, without running it."""
    import numba

    from netjoin_workers.backends.cpu.microkernel import find_passing_panel

    signature = "(u4[:, ::1], i8[::1], u4[::1], u4[:, :, ::1], i8[::1], u4[:, ::1], u8[::1])"
    compiled = numba.njit(signature)(lambda a, b, c, d, e, f, g: find_passing_panel(a, b, c, d, e, 0, 9, f, g))
    return compiled.inspect_asm(compiled.signatures[0])


if __name__ == "__main__":
    task, pickle_path = sys.argv[1], Path(sys.argv[2])
    if task == "assembly":
        output = compile_microkernel()
    else:
        if task == "emulate":
            emulate_vnni()
        output = run_joins(), search_shards(*pickle.loads(pickle_path.read_bytes()))
    pickle_path.write_bytes(pickle.dumps(output))
