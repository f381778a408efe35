"""Builds and loads warm_path.c. Where that cannot be done, Python does its work more slowly."""

import functools
import importlib.util
import sys
import sysconfig
import threading
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, TypeVar

import torch

from autoselect.backends.native.toolchain import Toolchain
from autoselect.core import settings, torch_internals
from autoselect.core.digest import digest
from autoselect.core.errors import summary
from autoselect.core.libraries import library_path, read_intact, save

Class = TypeVar("Class", bound=type)

#: None until `load` has succeeded.
module: ModuleType | None = None

_intercepted: list[type] = []


class _Library(NamedTuple):
    module: ModuleType
    name: str
    file: bytes


def _import(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("warm_path", path)
    assert spec is not None and spec.loader is not None
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def _find_or_build() -> _Library:
    code = Path(__file__).with_name("warm_path.c").read_text()
    name = f"warm_path_{digest(code, sys.version, sysconfig.get_config_var('SOABI'))}"
    path = library_path(settings.current().cache_dir, name)
    if file := read_intact(path):
        try:
            return _Library(_import(str(path)), name, file)
        except ImportError:
            pass  # The cache is on a noexec mount, or was made on another system.
    headers = [f"-I{sysconfig.get_path(kind)}" for kind in ("include", "platinclude")]
    built, file = Toolchain().build(code, ["-O1", "-DNDEBUG", *headers], _import)
    return _Library(built, name, file)


@functools.cache
def _library() -> _Library | str:
    global module
    try:
        # Both are private to torch, though Inductor relies on them too, so they are tried first.
        allocate = torch_internals.cpu_allocator()
        torch_internals.tensor_guard(torch.empty(1, device="cpu"))
        library = _find_or_build()
    except Exception as error:
        return summary(error)
    tensor = torch.Tensor
    readers = (tensor.is_nested, tensor.numel, tensor.data_ptr)
    library.module.configure(tensor, torch.nn.Parameter, *readers, allocate)
    for kind in _intercepted:
        library.module.intercept(kind)
    module = library.module
    return library


@functools.cache
def _keep_in(cache_dir: Path, library: _Library) -> None:
    if not read_intact(path := library_path(cache_dir, library.name)):
        save(path, library.file)


@functools.cache
def start_loading() -> threading.Thread:
    """In the background, so that a first build passes while Triton is imported."""
    sysconfig.get_config_vars()  # Triton reads these too, and would see them half filled in.
    thread = threading.Thread(target=_library, name="autoselect-build")
    thread.start()
    return thread


def load() -> str | None:
    """Why the extension cannot be had, or None once `module` is set."""
    start_loading().join()
    library = _library()
    if isinstance(library, str):
        return library
    _keep_in(settings.current().cache_dir, library)
    return None


def intercepted(kind: Class) -> Class:
    """Calls of its instances try their `_shortcuts` first, and reach `__call__` only on a miss."""
    _intercepted.append(kind)
    if module is not None:
        module.intercept(kind)
    return kind
