"""The kernel cache, and each patch of Numba's private interfaces."""

import gc
import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from netjoin_workers import jit
from netjoin_workers.jit import cache, numba_internals

OTHER_USER_ID = 54321
needs_superuser = pytest.mark.skipif(os.geteuid() != 0, reason="only the superuser can act as other users")


def run_kernel(cache_root, user_id=None):
    """Call a cached kernel in a new process, and return whether it had to be compiled."""
    script = (
        "import os, sys, numpy as np; from netjoin_workers.spaces.base import compute_row_norms;"
        "from netjoin_workers.jit import cache; user_id = int(sys.argv[1]);"
        "cache.os = type(sys)('os'); vars(cache.os).update(vars(os), geteuid=lambda: user_id);"
        "print(compute_row_norms(np.array([[3.0, 4.0]]))[0])"
    )
    environment = {"NETJOIN_CACHE_DIR": str(cache_root), "XDG_CACHE_HOME": str(cache_root.parent / "home")}
    command = [sys.executable, "-c", script, str(os.geteuid() if user_id is None else user_id)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.stdout == "5.0\n", process.stderr
    return "compiling" in process.stderr


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("NETJOIN_CACHE_DIR", str(tmp_path / "shared"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    cache._find_writable_directory.cache_clear()
    yield tmp_path / "shared"
    cache._find_writable_directory.cache_clear()


def test_a_truncated_entry_is_recompiled_and_replaced(cache_root):
    assert run_kernel(cache_root)
    (entry,) = cache_root.glob("*/compute_row_norms-*")
    entry.write_bytes(entry.read_bytes()[:1000])
    assert run_kernel(cache_root)
    assert not run_kernel(cache_root)


@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_corrupt_entry_is_a_miss(cache_root, corrupt):
    cache.save_entry("key", b"payload")
    assert cache.load_entry("key") == b"payload"
    (entry,) = cache_root.glob("*/*")
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert cache.load_entry("key") is None


def test_a_renamed_entry_is_a_miss(cache_root):
    cache.save_entry("key", b"payload")
    (entry,) = cache_root.glob("*/*")
    entry.rename(entry.with_name("other"))
    assert cache.load_entry("other") is None


@pytest.mark.parametrize("pattern", ["*", "*/key"], ids=["directory", "file"])
@pytest.mark.parametrize("change", ["group-writable", "world-writable", pytest.param("owner", marks=needs_superuser)])
def test_an_entry_that_another_user_could_have_written_is_a_miss(cache_root, pattern, change):
    cache.save_entry("key", b"payload")
    (path,) = cache_root.glob(pattern)
    if change == "owner":
        os.chown(path, OTHER_USER_ID, -1)
    else:
        path.chmod(0o775 if change == "group-writable" else 0o757)
    assert cache.load_entry("key") is None


@needs_superuser
def test_a_cache_warmed_by_the_superuser_serves_other_users(cache_root):
    assert run_kernel(cache_root)
    assert not run_kernel(cache_root, OTHER_USER_ID)


def test_an_unusable_root_falls_back_to_the_users_own_cache(cache_root):
    cache_root.write_text("not a directory")
    cache.save_entry("key", b"payload")
    assert cache.load_entry("key") == b"payload"
    assert [path.name for path in (cache_root.parent / "home").rglob("key")] == ["key"]


def test_the_source_digest_covers_transitive_imports_only(tmp_path, monkeypatch):
    package = tmp_path / "netjoin_workers"
    package.mkdir()
    (package / "caller.py").write_text("from netjoin_workers import callee\n")
    (package / "callee.py").write_text("from netjoin_workers.constants import (\n    LIMIT,\n)\n")
    monkeypatch.setattr(cache, "_PACKAGE_PARENT", tmp_path)
    monkeypatch.setattr(cache, "_read_module", cache._read_module.__wrapped__)

    def digest_after_writing(name, source):
        (package / name).write_text(source)
        return cache.compute_source_digest.__wrapped__("netjoin_workers.caller")

    original = digest_after_writing("constants.py", "LIMIT = 1\n")
    assert digest_after_writing("unrelated.py", "LIMIT = 2\n") == original
    assert digest_after_writing("constants.py", "LIMIT = 2\n") != original


def test_a_callee_is_compiled_once_for_all_constants():
    add_one = jit.internal_jit(lambda value: value + 1)
    assert numba.njit(lambda: add_one(1) + add_one(2))() == 5
    assert add_one.signatures == [(numba.int64,)]


def test_the_gc_threshold_is_raised_only_during_compilation():
    class Dispatcher:
        def compile(self, signature):
            return gc.get_threshold()

    original, dispatcher = gc.get_threshold(), Dispatcher()
    numba_internals.reduce_gc_during_compilation(dispatcher)
    assert dispatcher.compile(())[0] > original[0]
    assert gc.get_threshold() == original


def test_an_inlined_function_skips_its_own_optimisation(monkeypatch):
    library_type, optimised = numba.core.codegen.CPUCodeLibrary, []
    optimise = library_type._optimize_final_module
    monkeypatch.setattr(
        library_type, "_optimize_final_module", lambda library: (optimised.append(library.name), optimise(library))
    )

    @jit.inline_jit
    def callee(values):
        return values[0] * 2

    @numba.njit
    def caller(values):
        return callee(values)

    assert caller(np.array([4.0])) == 8
    assert {"caller", "callee"} & {name.rpartition(".")[2] for name in optimised} == {"caller"}


def test_a_function_without_reference_counting_cannot_allocate():
    allocate = jit.internal_jit(lambda: np.zeros(3).sum())
    with pytest.raises(Exception, match="NRT"):
        numba.njit(lambda: allocate())()


def test_the_compilation_target_follows_numbas_overrides():
    script = "from netjoin_workers.jit.numba_internals import *; print(get_compilation_target()[1])"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "generic\n"
