"""Every use of Numba's private interfaces. Each has a test, and pyproject.toml caps Numba's version for them."""

import gc
import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

from netjoin_workers.jit import cache

# Compiler flags that Numba does not document.
NO_REFERENCE_COUNTING = {"_nrt": False}
NO_PYTHON_WRAPPER = {"no_cpython_wrapper": True}
NO_C_WRAPPER = {"no_cfunc_wrapper": True}

# The compiler allocates so many objects that the default threshold spends a twelfth of its time collecting.
_COMPILER_GC_THRESHOLD = 30_000


def get_compilation_target() -> tuple[str, str, str]:
    """Return the triple, CPU name and CPU features that Numba compiles for, after its environment overrides."""
    target: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()
    return target


class _KernelCache(NullCache):
    """Replaces Numba's cache, which misses edits to callees, races on its index, and loads any user's files."""

    def __init__(self, function: Any, variant: object) -> None:
        self._function = function
        self._variant = variant

    def _compute_key(self, signature: Any) -> str:
        function = self._function
        versions = sys.implementation.cache_tag, numba.__version__, np.__version__
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        source = cache.compute_source_digest(function.__module__), function.__code__.co_firstlineno
        identity = repr((versions, get_compilation_target(), self._variant, source, signature)).encode()
        return f"{function.__name__}-{hashlib.sha256(identity + dumps(closure)).hexdigest()[:32]}"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        if payload := cache.load_entry(self._compute_key(sig)):
            stored_signature, state = pickle.loads(payload)
            if stored_signature == sig:  # two types may print alike
                return CompileResult._rebuild(target_context, *state)
        cache.log_compilation()
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if not cres.library.has_dynamic_globals:  # such code holds addresses of this process
            cache.save_entry(self._compute_key(sig), dumps((sig, cres._reduce())))


def enable_cache(dispatcher: Any, variant: object) -> None:
    """Cache `dispatcher` on disk. `variant` is whatever else, besides source and target, changes its code."""
    dispatcher._cache = _KernelCache(dispatcher.py_func, variant)


def ignore_literal_types(dispatcher: Any) -> None:
    """Keep Numba from compiling `dispatcher` again for each constant that another kernel passes to it."""
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda argument_types, keywords: get_call_template(
        tuple(map(numba.types.unliteral, argument_types)), keywords
    )


@contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _COMPILER_GC_THRESHOLD))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def reduce_gc_during_compilation(dispatcher: Any) -> None:
    """Collect garbage less often while `dispatcher` compiles."""
    compile_signature: Callable[[Any], Any] = dispatcher.compile

    def compile_with_less_gc(signature: Any) -> Any:
        with global_compiler_lock, _raise_gc_threshold():  # the lock keeps threads from interleaving the restores
            return compile_signature(signature)

    dispatcher.compile = compile_with_less_gc


class UnoptimizedCompiler(Compiler):
    """Skips a function's own LLVM optimisation pass, which is wasted if every caller inlines and optimises it."""

    def define_pipelines(self) -> Any:
        library = self.state.library = self.state.targetctx.codegen().create_library(self.state.func_id.func_qualname)
        library._optimize_final_module = lambda: None
        return super().define_pipelines()  # type: ignore[no-untyped-call]
