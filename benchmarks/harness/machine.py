"""The CPU, and the environment variables that select each library's instruction set. Linux only."""

import os
from pathlib import Path

AVX2_FEATURES = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+popcnt"


def read_cpu_info(key: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":", 1)[1].strip() for line in lines if line.startswith(key)), "")


def count_cores() -> int:
    return len(os.sched_getaffinity(0))


def has_cpu_feature(flag: str) -> bool:
    """False for every AVX-512 flag once `configure_instruction_set` has restricted the run to AVX2."""
    return flag in read_cpu_info("flags").split() and os.environ.get("NUMBA_CPU_FEATURES") != AVX2_FEATURES


def get_instruction_set() -> str:
    return "avx512-vnni" if has_cpu_feature("avx512_vnni") else "avx2"


def describe_machine() -> str:
    return f"{read_cpu_info('model name')}, {count_cores()} cores, {get_instruction_set()}"


def configure_instruction_set(force_avx2: bool) -> None:
    """Set the environment that worker processes inherit."""
    if force_avx2:
        os.environ.update(FAISS_SIMD_LEVEL="AVX2", NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=AVX2_FEATURES)
    # The OpenBLAS in FAISS's wheel does not detect recent AMD CPUs, and defaults to kernels that are 4x slower.
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if has_cpu_feature("avx512f") else "Haswell"
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
