"""What is put into torch, Triton and autoselect as a program imports each. Nothing may fail it."""

import functools
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import Any

from autoselect.core import errors
from autoselect.core.errors import summary, warn_once
from autoselect.tools.ipc.request import GIVEN

_JIT_CLASSES = {
    "triton.runtime.jit": "JITFunction",
    "triton.runtime.interpreter": "InterpretedFunction",
}
_patched_calls: list[Callable[..., Any]] = []


@contextmanager
def _past_the_programs_files() -> Iterator[None]:
    """Dynamo imports `profile` and the like, and must not run a script of that name."""
    own, known = list(sys.path), set(sys.modules)
    script = getattr(sys.modules["__main__"], "__file__", None) or "-"
    beside = str(Path(script).resolve().parent)
    standard = sysconfig.get_path("stdlib")
    sys.path[:] = reordered = sorted(own, key=lambda entry: (entry != standard, entry == beside))
    try:
        yield
    finally:
        sys.path[:] = own + [entry for entry in sys.path if entry not in reordered]
        for name in (sys.modules.keys() - known) & sys.stdlib_module_names:
            found = machinery.PathFinder.find_spec(name)
            origin = getattr(sys.modules[name], "__file__", None)
            if found and found.origin and origin and found.origin != origin:
                del sys.modules[name]  # The program may yet import its own.


@functools.cache
def _module_caller(torchs_call: Callable[..., Any]) -> Callable[..., Any]:
    """Made at the first call of a module, since many processes make none."""
    try:
        with _past_the_programs_files():
            from autoselect.core.torch_internals import dynamo
            from autoselect.model.everywhere import Everywhere
            from autoselect.model.options import parse_options

            dynamo()
        options = parse_options(**GIVEN.options or {})
        return Everywhere(options, torchs_call, _patched_calls[-1]).call
    except Exception as error:
        warn_once("run", f"modules run unchanged in this process, because of {summary(error)}")
        return lambda module, args, kwargs: torchs_call(module, *args, **kwargs)


def _hook_module_calls(torch: Any) -> None:
    with _past_the_programs_files():
        from autoselect.core.torch_internals import is_dynamo_watching

    torchs_call, is_dynamo_compiling = torch.nn.Module.__call__, torch.compiler.is_dynamo_compiling

    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or is_dynamo_watching():
            return torchs_call(module, *args, **kwargs)
        return _module_caller(torchs_call)(module, args, kwargs)

    torch.nn.Module.__call__ = __call__
    _patched_calls.append(__call__)


def _keep_dynamo_out() -> None:
    """It would share the traces of that one function among all modules."""
    from autoselect.core.torch_internals import DYNAMO, inline_only

    for call in _patched_calls if DYNAMO in sys.modules else ():
        inline_only(call)


@functools.cache
def _select_packages() -> None:
    from autoselect.kernel.decorating import select_packages_named

    select_packages_named(GIVEN.packages)


def _hook_jit_definitions(kind: Any) -> None:
    """Until a package defines a kernel, the program may still be setting Triton up."""
    tritons_init = kind.__init__
    prefixes = tuple(f"{name}." for name in GIVEN.packages)

    @functools.wraps(tritons_init)
    def __init__(jit: Any, /, *args: Any, **keywords: Any) -> None:
        tritons_init(jit, *args, **keywords)
        with suppress(Exception):
            home = jit.fn.__globals__["__name__"].replace("__mp_main__", "__main__")
            if f"{home}.".startswith(prefixes):
                _select_packages()

    kind.__init__ = __init__


def install(module: ModuleType) -> None:
    """In a module that `sitecustomize` watches, just after it has run."""
    name = module.__name__
    if name == "autoselect.runtime.call_counts":
        from autoselect.tools.running import tally

        tally.start()
        errors.obeys_filters = False  # The program's filters are about its own warnings.
    elif name.startswith("torch") and GIVEN.options is not None:
        if name == "torch":
            _hook_module_calls(module)
        if _patched_calls:
            _keep_dynamo_out()
    elif not name.startswith("torch") and GIVEN.launches_folder:
        from autoselect.tools.recording import hooks

        hooks.install(module)
    if name in _JIT_CLASSES and GIVEN.packages:
        _hook_jit_definitions(getattr(module, _JIT_CLASSES[name]))
