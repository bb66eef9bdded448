"""Limit BLAS to one thread. The executor already uses every core, so BLAS threads would oversubscribe them."""

from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController

from netjoin.execution.shared_context import SharedContext


@SharedContext
def limit_blas_threads() -> AbstractContextManager[object]:
    limit: AbstractContextManager[object] = _find_blas_libraries().limit(limits=1)
    return limit


@cache
def _find_blas_libraries() -> ThreadpoolController:
    """Return the loaded BLAS libraries. Finding them takes milliseconds, and setting their limit microseconds."""
    import scipy.linalg  # noqa: F401  (loads SciPy's own OpenBLAS, the one that Numba calls)

    return ThreadpoolController().select(user_api="blas")
