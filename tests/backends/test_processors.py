"""Each instruction set gives identical results, including from shards that another one wrote."""

import os
import pickle
import platform
import re
import subprocess
import sys

import llvmlite.binding
import numpy as np
import pytest

from support import on_processor

HOST_FEATURES = llvmlite.binding.get_host_cpu_features()
IS_X86 = platform.machine() in ("x86_64", "AMD64")
VNNI = {
    "NUMBA_CPU_NAME": "cascadelake",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni",
}
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
GENERIC = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}


def start_task(task, overrides, pickle_path, task_input=None):
    pickle_path.write_bytes(pickle.dumps(task_input))
    environment = os.environ | overrides | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-m", on_processor.__name__, task, pickle_path], env=environment)


def wait_for_output(process, pickle_path):
    assert process.wait() == 0
    return pickle.loads(pickle_path.read_bytes())


@pytest.fixture(scope="module")
def native_results():
    return on_processor.run_joins()[1]


@pytest.mark.parametrize(
    ("backend_name", "overrides"),
    [
        ("avx512vnni", VNNI),
        pytest.param("avx2", AVX2, marks=pytest.mark.skipif(not HOST_FEATURES.get("avx2"), reason="needs AVX2")),
        ("blas", GENERIC),
    ],
)
def test_every_microkernel_gives_the_same_output(backend_name, overrides, native_results, tmp_path):
    is_emulated = backend_name == "avx512vnni" and not HOST_FEATURES.get("avx512vnni")
    shards = on_processor.write_shards(str(tmp_path))
    pickle_path = tmp_path / "exchange.pickle"
    process = (
        start_task("emulate", {}, pickle_path, shards)
        if is_emulated
        else start_task("run", overrides, pickle_path, shards)
    )
    (actual_name, exact_results, recall), result_from_native_shards = wait_for_output(process, pickle_path)
    assert actual_name == backend_name
    assert recall >= 0.9
    for case, expected in native_results.items():
        np.testing.assert_array_equal(exact_results[case], expected, err_msg=str(case))
    np.testing.assert_array_equal(result_from_native_shards, native_results["generate_blobs", "euclidean"])


@pytest.mark.skipif(not IS_X86, reason="needs LLVM's x86 target")
def test_the_vnni_microkernel_compiles_to_its_instruction_and_keeps_its_sums_in_registers(tmp_path):
    pickle_path = tmp_path / "assembly.pickle"
    assembly = wait_for_output(start_task("assembly", VNNI, pickle_path), pickle_path)
    loop = assembly[assembly.index("vpdpbusd") : assembly.rindex("vpdpbusd")]
    assert loop.count("vpdpbusd") >= 23
    assert not re.search(r"%zmm.*\(%r[sb]p\)|\(%rsp\).*%zmm", loop)


def test_processes_that_compile_at_once_agree(tmp_path):
    script = (
        "import numpy as np; from netjoin_workers.spaces.base import compute_row_norms; import sys;"
        "print(*(compute_row_norms(np.array([[3, 4]], dtype))[0] for dtype in sys.argv[1:]))"
    )
    dtypes = ["uint8", "float32", "float64"]
    environment = os.environ | {"NETJOIN_CACHE_DIR": str(tmp_path)}
    did_compile = []
    for _ in ("cold", "warm"):
        commands = [[sys.executable, "-c", script, *np.roll(dtypes, shift)] for shift in range(4)]
        processes = [
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            for command in commands
        ]
        outputs, logs = zip(*(process.communicate() for process in processes), strict=True)
        assert outputs == ("5.0 5.0 5.0\n",) * 4
        did_compile.append("compiling" in "".join(logs))
    assert did_compile == [True, False]


def test_workers_import_neither_dask_nor_arrow_nor_the_pipeline():
    script = (
        "import importlib, pkgutil, sys, netjoin_workers as w;"
        "[importlib.import_module(m.name) for m in pkgutil.walk_packages(w.__path__, 'netjoin_workers.')];"
        "print(sorted({'dask', 'pyarrow', 'netjoin', 'numba'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['numba']\n"
