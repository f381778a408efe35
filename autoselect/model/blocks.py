"""Which modules are worth capturing. It is read from their code, since tracing is what is slow.

A wrong guess costs a trace or a gain, and never a result.
"""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from autoselect.catalogue import registry
from autoselect.model import losses
from autoselect.region.torch_calls import COMPOSITES
from autoselect.runtime.op import Op

_HELPER_DEPTH = 3
# They have a `sqrt` or a `log` that is not a tensor's.
_NOT_TORCH = ("math", "np", "numpy", "logger", "logging")


@functools.cache
def _op_names() -> frozenset[str]:
    ops = registry.BUILT_IN.values()
    # An op's later aliases are such as `max`, which is mostly a reduction.
    spelled = [name for op in ops for name in (op.name, *op.aliases[:1])]
    return frozenset([*spelled, *COMPOSITES, losses.NAME, "normalize", "expit", "logsumexp"])


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


@functools.lru_cache(maxsize=1024)
def _mentions(code: types.CodeType) -> tuple[bool, frozenset[str], frozenset[str]]:
    """Whether it names an op, then the attributes of `self` and the other names that it reads."""
    names_an_op, attributes, others, before = False, set(), set(), None
    for step in _instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and before == "self":
            attributes.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and before not in _NOT_TORCH:
            names_an_op |= step.argval.rstrip("_") in _op_names()
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            others.add(step.argval)
        # From Python 3.13, one instruction may load two variables.
        before = step.argval[-1] if type(step.argval) is tuple and step.argval else step.argval
    return names_an_op, frozenset(attributes), frozenset(others)


def _calls_an_op(target: Any, module: nn.Module, depth: int = _HELPER_DEPTH) -> bool:
    if isinstance(target, Op):
        return True
    if isinstance(target, functools.partial):
        return _calls_an_op(target.func, module, depth)
    if not inspect.isroutine(target):
        return False
    function = inspect.unwrap(getattr(target, "__func__", target))
    home = getattr(function, "__module__", None) or ""
    package = home.partition(".")[0]
    if package == "torch" and not home.startswith("torch.nn.modules"):
        return getattr(function, "__name__", "").rstrip("_") in _op_names()
    if not depth or not inspect.isfunction(function) or package in sys.stdlib_module_names:
        return False
    names_an_op, attributes, others = _mentions(function.__code__)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    enclosed = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    helpers = [enclosed.get(name, function.__globals__.get(name)) for name in others]
    helpers += [inspect.getattr_static(module, name, None) for name in attributes]
    if "super" in others:
        helpers += [vars(base).get(function.__name__) for base in type(module).__mro__[1:]]
    return names_an_op or any(_calls_an_op(helper, module, depth - 1) for helper in helpers)


def _holds_an_op(module: nn.Module) -> bool:
    forwards = (vars(module).get("forward"), inspect.getattr_static(type(module), "forward"))
    return any(_calls_an_op(forward, module) for forward in forwards)


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def is_one_step(module: nn.Module) -> bool:
    """An activation, or one of torch's own layers. Its region goes on in its parent."""
    is_bare = _is_torchs(module) or not list(module.parameters())
    return is_bare and not list(module.children())


def _is_a_stack(module: nn.Module) -> bool:
    layers = [type(child) for child in module.children() if list(child.children())]
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    return is_container and len(set(layers)) < len(layers)


def is_block(module: nn.Module) -> bool:
    """Whether it holds a region, and no stack of layers that would be traced one by one."""
    steps = (child for child in module.children() if is_one_step(child))
    return any(map(_holds_an_op, (module, *steps))) and not any(map(_is_a_stack, module.modules()))


def may_hold_a_region(module: nn.Module) -> bool:
    """False only for what is made of such as `nn.Linear` alone."""
    return any(not _is_torchs(part) or _holds_an_op(part) for part in module.modules())
