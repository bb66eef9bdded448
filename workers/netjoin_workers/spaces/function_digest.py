"""A digest of a user-defined function, which is equal in every process that has the same definition.

Indexes and reports store it, so a change to what is hashed, or to its order, invalidates them.
"""

import dis
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_INSTALL_DIRECTORIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_SCALAR_TYPES = (type(None), bool, int, float, complex, str)
_PICKLE_PROTOCOL = 4  # fixed, since it determines what `__reduce_ex__` returns


def _is_installed(module_name: Any) -> bool:
    """Return whether a module is in the standard library or in site-packages. Its code is identified by name only."""
    if not isinstance(module_name, str) or module_name not in sys.modules or module_name == "__main__":
        return False
    path = getattr(sys.modules[module_name], "__file__", None)
    return path.startswith(_INSTALL_DIRECTORIES) if path else module_name.partition(".")[0] in sys.stdlib_module_names


def _find_operands(code: CodeType, *opnames: str) -> Iterator[str]:
    """Yield the operand of each instruction in `opnames`, from `code` and the code nested in it."""
    yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in opnames)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_operands(constant, *opnames)


def _list_referenced_values(function: FunctionType) -> list[Any]:
    """Return the globals and closure values that `function` reads, with the attributes of any user module."""
    code = function.__code__
    values = [function.__globals__.get(name) for name in _find_operands(code, "LOAD_GLOBAL", "LOAD_NAME")]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            values.append(cell.cell_contents)
    user_modules = [value for value in values if isinstance(value, ModuleType) and not _is_installed(value.__name__)]
    for module in user_modules:
        values += [vars(module).get(name) for name in _find_operands(code, "LOAD_ATTR", "LOAD_METHOD")]
    return values


def _list_components(value: Any) -> list[Any]:
    """Return the objects that define `value`: its children in the graph that is hashed."""
    if hasattr(type(value), "py_func") or "py_func" in getattr(value, "__dict__", ()):  # compiled by Numba
        return [value.py_func, value.targetoptions]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_argcount]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, FunctionType | type):
        if _is_installed(value.__module__) and "<" not in value.__qualname__:  # not a lambda or a nested function
            return [value.__module__, value.__qualname__]
        if isinstance(value, FunctionType):
            return [value.__code__, value.__defaults__, value.__kwdefaults__, _list_referenced_values(value)]
        attributes = {
            name: attribute
            for name, attribute in vars(value).items()
            if (callable(attribute) or not name.startswith("__")) and name != "_abc_impl"
        }
        return [value.__bases__, attributes]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if type(value) in (set, frozenset):  # their iteration order differs between processes
        return sorted(map(compute_function_digest, value))
    if type(value) in (list, tuple, dict):
        return [*value, *value.values()] if isinstance(value, dict) else list(value)
    try:
        reduced = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # an object that cannot be identified is treated as different from every other
        return [getattr(value, "__qualname__", None) or os.urandom(16)]
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(component) if isinstance(component, Iterator) else component for component in reduced]


def _get_module_names(value: Any) -> list[Any]:
    """Return the modules that `value` depends on, and whose code `compute_function_digest` does not cover."""
    if isinstance(value, ModuleType):
        return [value.__name__] if _is_installed(value.__name__) else []
    if isinstance(value, CodeType):
        return list(_find_operands(value, "IMPORT_NAME"))
    module_name = getattr(value, "__module__", None) if callable(value) else None
    return [module_name] if _is_installed(module_name) or not isinstance(value, FunctionType | type) else []


def find_packages(functions: list[Any]) -> set[str]:
    """Return the top-level packages, outside the standard library, that `functions` and their callees refer to."""
    packages: set[str] = set()
    visited: dict[int, Any] = {}
    pending = list(functions)
    while pending:
        value = pending.pop()
        if type(value) in (*_SCALAR_TYPES, bytes) or id(value) in visited:
            continue
        visited[id(value)] = value
        names = {name.partition(".")[0] for name in _get_module_names(value) if isinstance(name, str)}
        packages |= names - sys.stdlib_module_names - {"", "__main__"}
        if not (isinstance(value, FunctionType) and _is_installed(value.__module__)):
            pending += _list_components(value)
        elif not names <= sys.stdlib_module_names:  # a library's other globals are state, which differs between runs
            referenced_values = _list_referenced_values(value)
            pending += [callee for callee in referenced_values if isinstance(callee, FunctionType | ModuleType)]
    return packages


def compute_function_digest(function: Any) -> str:
    """Return 16 hexadecimal digits that cover the bytecode of `function` and every value that it refers to."""
    digest = hashlib.sha256()
    visited: dict[int, tuple[int, Any]] = {}  # by id: the visit's index, and the object, so that its id is not reused
    pending = [function]
    while pending:
        value = pending.pop()
        if type(value) in _SCALAR_TYPES:
            digest.update(f"{value!a},".encode())
        elif type(value) is bytes:
            digest.update(hashlib.sha256(value).digest())
        elif id(value) in visited:
            digest.update(f"again {visited[id(value)][0]},".encode())
        else:
            if not isinstance(value, tuple | frozenset):  # the compiler may or may not share equal constants
                visited[id(value)] = len(visited), value
            components = _list_components(value)
            pending += components
            digest.update(f"{type(value).__name__} of {len(components)},".encode())
    return digest.hexdigest()[:16]
