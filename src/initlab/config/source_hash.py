"""Hash the user's code with every value that it can reach.

A function is hashed by its bytecode, defaults, closure and globals, so a comment changes nothing.
Code from an installed package is hashed by its name and the package's version.
"""

import dis
import hashlib
import importlib.util
import logging
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

PRIMITIVE_TYPES = (type(None), bool, int, float, complex, str, bytes, range, type(...))
# Attributes that an interpreter or a library adds, and that differ between processes.
VOLATILE_ATTRIBUTES = ("_abc_impl", "_thread", "_iterator", "trainer", "_trainer")


def compute_source_hash(
    value: Any,
    reads_files: bool = False,
    seen_tensors: list[Any] | None = None,
    enclosing_set_ids: tuple[int, ...] = (),
) -> str:
    """With `reads_files`, a path to an existing file stands for that file's contents.

    With `seen_tensors`, a tensor stands for its `id`. It is appended, so that this stays unique.
    """
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
    hasher = hashlib.sha256()
    # Holds a reference to each object, so that its id stays unique.
    visited: dict[int, tuple[int, Any]] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        if reads_files and isinstance(item, str | Path) and _is_file(item):
            with Path(item).open("rb") as file:
                item = hashlib.file_digest(file, "sha256").digest()
        if seen_tensors is not None and isinstance(item, tensor_type):
            seen_tensors.append(item)
            item = id(item)
        if type(item) in PRIMITIVE_TYPES:
            hasher.update(f"{item!r},".encode())
        elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
            hasher.update(f"{item.dtype}{item.shape}".encode())
            hasher.update(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
        elif id(item) in visited:
            hasher.update(f"#{visited[id(item)][0]},".encode())
        else:
            if not isinstance(item, tuple | frozenset | CodeType):  # Python may merge equal ones.
                visited[id(item)] = len(visited), item
            parts = _list_parts(item, enclosing_set_ids)
            hasher.update(f"{type(item).__name__}({len(parts)}".encode())
            pending += parts
    return hasher.hexdigest()[:12]


def _list_parts(value: Any, enclosing_set_ids: tuple[int, ...]) -> list[Any]:
    torch = sys.modules.get("torch")
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        items = [
            (k, v) for k, v in value.items() if not (type(k) is str and k in VOLATILE_ATTRIBUTES)
        ]
        return [part for item in items for part in item]
    if isinstance(value, set | frozenset):
        if id(value) in enclosing_set_ids:  # One of its own elements refers to it.
            return []
        set_ids = (*enclosing_set_ids, id(value))
        return sorted(compute_source_hash(x, enclosing_set_ids=set_ids) for x in value)
    if torch and isinstance(value, torch.Tensor):
        values = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8)
        return [str(value.dtype), tuple(value.shape), value.requires_grad, values.numpy()]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, FunctionType):
        return _list_function_parts(value)
    if isinstance(value, ModuleType | type):
        module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if _is_library(module_name):
            return [value.__name__, _describe_library(module_name)]
        members = {k: v for k, v in vars(value).items() if not k.startswith("__") or callable(v)}
        return [
            getattr(value, "__bases__", ()),
            *(part for k in sorted(members) for part in (k, members[k])),
        ]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if hasattr(type(value), "__wrapped__") or "__wrapped__" in getattr(value, "__dict__", ()):
        return [value.__wrapped__]  # A static method, a class method or a cached function.
    if isinstance(value, logging.Logger):
        return []
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # Such as a lock or an open file.
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _list_function_parts(function: FunctionType) -> list[Any]:
    closure = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            closure.append(cell.cell_contents)
    module_name = function.__globals__.get("__name__", "__main__")
    if _is_library(module_name):  # A library's decorator may wrap the user's function.
        wrapped_functions = [value for value in closure if isinstance(value, FunctionType)]
        return [function.__qualname__, _describe_library(module_name), wrapped_functions]

    parts: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__, closure]
    for instruction in _iterate_instructions(function.__code__):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            parts.append(function.__globals__.get(instruction.argval))
        elif instruction.opname == "IMPORT_NAME":
            parts.append(_import_user_module(instruction.argval, function))
    return parts


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _import_user_module(name: str, function: FunctionType) -> ModuleType | None:
    """Return the module that `function` imports in its body, unless it is installed."""
    for candidate in (name, f"{function.__globals__.get('__package__')}.{name}".rstrip(".")):
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(candidate.partition(".")[0])
            if spec:
                return None if is_library_path(spec.origin) else importlib.import_module(candidate)
    return None


def _is_library(module_name: str) -> bool:
    package_name = module_name.partition(".")[0]
    if package_name in ("initlab", *sys.stdlib_module_names):
        return True
    path = getattr(sys.modules.get(package_name), "__file__", None)
    return package_name != "__main__" and is_library_path(path)


@lru_cache(maxsize=4096)
def is_library_path(path: str | None) -> bool:
    if path and {"site-packages", "dist-packages"} & set(Path(path).parts):
        return True  # Also of another environment, as with a cluster's modules.
    directories = [
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
    ]
    return path is not None and any(Path(path).is_relative_to(d) for d in directories)


def _describe_library(module_name: str) -> str:
    package = sys.modules.get(module_name.partition(".")[0])
    version = str(vars(package).get("__version__", "")) if package else ""
    return f"{module_name} {version.partition('+')[0]}"  # A CPU and a CUDA build are one version.


def _is_file(path: str | Path) -> bool:
    with suppress(OSError, ValueError):
        return Path(path).is_file()
    return False
