"""The decorators that compile kernels: serial, without the GIL, and cached on disk."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np

from netjoin_workers.jit import cpu_features, numba_internals
from netjoin_workers.jit.numba_internals import NO_C_WRAPPER, NO_PYTHON_WRAPPER, NO_REFERENCE_COUNTING

Array = np.ndarray[Any, Any]


def _apply_njit(function: Callable[..., Any], **options: Any) -> Any:
    function.__annotations__ = {}  # Numba ignores them, but would evaluate forward references too early
    return numba.njit(**options)(function)


def _create_dispatcher[Function: Callable[..., Any]](function: Function, cached: bool, **flags: Any) -> Function:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", **NO_C_WRAPPER, **flags}
    dispatcher = _apply_njit(function, **options)
    if cached:
        numba_internals.enable_cache(dispatcher, cpu_features.MICROKERNEL)
    numba_internals.ignore_literal_types(dispatcher)
    numba_internals.reduce_gc_during_compilation(dispatcher)
    return cast(Function, dispatcher)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with strict floating point, which gives the same bits on every processor."""
    return _create_dispatcher(function, True, fastmath=False)  # explicit, or a fastmath caller's flags would apply


def no_nrt_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a strict kernel that allocates and returns no array, so that calls to it count no references."""
    return _create_dispatcher(function, True, fastmath=False, **NO_REFERENCE_COUNTING)


def internal_jit[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a non-allocating function that only kernels call. A Python wrapper would double its compile time."""
    return _create_dispatcher(function, False, fastmath=False, **NO_REFERENCE_COUNTING, **NO_PYTHON_WRAPPER)


def inline_jit[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a non-allocating function that LLVM inlines into kernels, and whose sums may be reassociated."""
    return _create_dispatcher(
        function,
        False,
        fastmath={"reassoc", "contract"},
        forceinline=True,
        pipeline_class=numba_internals.UnoptimizedCompiler,
        **NO_REFERENCE_COUNTING,
        **NO_PYTHON_WRAPPER,
    )


def fastmath_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with reassociated sums, so that they vectorise. For results whose last bits a margin covers."""
    return _create_dispatcher(function, True, fastmath={"reassoc", "contract", "nsz", "nnan"})


def ir_inline_jit[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline into kernels at Numba's IR level, so that array arguments are not reference-counted on each call."""
    return cast(Function, _apply_njit(function, inline="always"))


def make_read_only(array: Array) -> Array:
    """Return a contiguous read-only view. Arrow's arrays are read-only, and writable ones would compile again."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
