"""Graph breaks that Dynamo does not make by itself, where a trace would depart from Python.

Each function takes one of Dynamo's own, and gives what stands in for it during our traces.
"""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from autoselect.core import torch_internals
from autoselect.core.callers import LIBRARIES
from autoselect.core.torch_internals import REDIRECTION, find, is_compiled
from autoselect.model.patch_internals import VARIABLES, Change, Method

LAZY = "The first call of a lazy module"
_CACHED = "A function with a cache"
_COMPILED = "Code that you have compiled"


def break_graph(title: str) -> Any:
    unimplemented = find(
        "torch._dynamo.exc:unimplemented_v2", "torch._dynamo.exc:unimplemented", otherwise=None
    )
    unimplemented(gb_type=title, context="", explanation="it runs as written", hints=[])


def _home_of_cache(wrapper: Any) -> str:
    """The file that defines the function and gives it its cache, if one file does both."""
    home = getattr(sys.modules.get(wrapper.__module__), "__dict__", {})
    is_there = home.get(getattr(wrapper, "__name__", "")) is wrapper
    return str(home.get("__file__")) if is_there else ""


def _at_caches(call: Method) -> Method:
    """Dynamo would look through `functools.cache`."""

    def respect(variable: Any, *arguments: Any, **keywords: Any) -> Any:
        wrapper = variable.wrapper_obj
        home = _home_of_cache(wrapper) if hasattr(wrapper, "cache_info") else None
        if home is None or home.startswith(LIBRARIES):
            return call(variable, *arguments, **keywords)
        if "-packages/" in home:  # Libraries ask such questions as whether a package is installed.
            with suppress(pkgutil.resolve_name("torch._dynamo.exc:ObservedException")):
                if (answer := call(variable, *arguments, **keywords)).is_python_constant():
                    return answer
        return break_graph(_CACHED)

    return respect


def _at_lazy_modules(initialise: Method) -> Method:
    """Dynamo would draw their weights while it traces, before the graph's own random numbers."""

    def leave(tracer: Any, module: Any, *arguments: Any) -> None:
        if hasattr(module, "_initialize_hook"):
            break_graph(LAZY)
        initialise(tracer, module, *arguments)

    return leave


def _where_compiled(code_of: Callable[..., object], method: Method) -> Method:
    """Dynamo would look through the program's own `torch.compile`, and so drop it."""

    def respect(*arguments: Any, **keywords: Any) -> Any:
        if is_compiled(code_of(*arguments)):
            break_graph(_COMPILED)
        return method(*arguments, **keywords)

    return respect


def _wrapped_function(variable: Any, *_: Any) -> object:
    return variable.wrapper_obj


def _named_method(variable: Any, tracer: Any, name: str) -> object:
    found = inspect.getattr_static(type(variable.value), name, None)
    return found if inspect.isfunction(found) else None


def _wrapped_module(builder: Any, module: Any) -> object:
    return module if "_orig_mod" in vars(module).get("_modules", ()) else None


def _code_of_module(variable: Any, *_: Any) -> object:
    """What a call of it runs. Dynamo would not notice a later `module.compile()`."""
    redirected = torch_internals.redirected_call(variable.value)
    if source := variable.source:
        guards = pkgutil.resolve_name("torch._dynamo.guards")
        is_absent = guards.GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT
        guards.install_guard(
            guards.AttrSource(source, REDIRECTION).make_guard(guards.GuardBuilder.TYPE_MATCH)
            if REDIRECTION in vars(variable.value)
            else source.make_guard(functools.partial(is_absent, attr=REDIRECTION))
        )
    forward = getattr(type(variable.value), "forward", None)  # A scripted class has none.
    return redirected if is_compiled(redirected) else forward


def changes(has_compiler: bool) -> list[Change]:
    builder = f"{VARIABLES}.builder:VariableBuilder"
    wrapper = f"{VARIABLES}.functions:WrapperUserFunctionVariable"
    always: list[Change] = [
        (wrapper, "call_function", _at_caches),
        (f"{VARIABLES}.nn_module", "initialize_lazy_module", _at_lazy_modules),
    ]
    compiled: list[tuple[str, str, Callable[..., object]]] = [
        (wrapper, "call_function", _wrapped_function),
        (f"{VARIABLES}:UserDefinedObjectVariable", "var_getattr", _named_method),
        (builder, "wrap_module", _wrapped_module),
        (f"{VARIABLES}:UnspecializedNNModuleVariable", "call_function", _code_of_module),
    ]
    if has_compiler:  # It takes the place of the program's own.
        return always
    return always + [
        (owner, name, functools.partial(_where_compiled, code_of))
        for owner, name, code_of in compiled
    ]
