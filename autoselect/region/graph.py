"""Questions about the nodes of a Dynamo graph."""

import operator
import re
from inspect import isfunction, signature
from typing import Any

import torch
from torch import fx

from autoselect.catalogue import tracing
from autoselect.core.callers import LIBRARIES, OUR_FOLDER
from autoselect.core.dtypes import FLOATS, dtype_name

_AUGMENTED = {
    operator.iadd: "add",
    operator.isub: "sub",
    operator.imul: "mul",
    operator.itruediv: "truediv",
    operator.ipow: "pow",
    operator.imod: "mod",
}
_CASTS = ("to", "float", "half", "bfloat16", "type", "type_as")
# Mixing many values, so that the last bit of one no longer decides an integer.
CONTRACTIONS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d")
#: Their result is always a new tensor. An einsum's may be a view.
ALLOCATING = (
    *(name for name in CONTRACTIONS if name != "einsum"),
    *("cat", "stack", "layer_norm", "softmax", "clone"),
)
#: Their result is new, or else lies in their first argument's memory.
MAY_BE_VIEWS = (
    *("getitem", "view", "reshape", "transpose", "permute", "t", "expand", "unsqueeze", "squeeze"),
    *("flatten", "contiguous", "chunk", "split", "expand_as", "view_as", "narrow"),
    "get_data_attr",
)
_WITHOUT_EFFECTS = (
    *ALLOCATING,
    *MAY_BE_VIEWS,
    *("einsum", "getattr", "size", "item", "floordiv", "sym_float"),
)
# These give their argument's own memory, if they only add or drop dimensions of one.
_RESHAPING = ("unsqueeze", "squeeze", "getitem", "view", "reshape", "expand")
_FILLS = ("ones_like", "zeros_like", "full_like")

Shape = tuple[str, ...]


def with_ones(input: torch.Tensor, dims: tuple[int | None, ...]) -> torch.Tensor:
    """A view that has these of its dimensions, and one of size 1 for each None."""
    return input.view([1 if dim is None else input.shape[dim] for dim in dims])


def first_max(*args: Any, **keywords: Any) -> Any:
    return torch.max(*args, **keywords).values


def first_min(*args: Any, **keywords: Any) -> Any:
    return torch.min(*args, **keywords).values


# The calls that we put into a graph ourselves.
_OURS: dict[Any, str] = {with_ones: "view", first_max: "first_max", first_min: "first_min"}


def value(node: Any) -> Any:
    """The fake tensor or symbolic number that Dynamo recorded."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def nodes_within(module: fx.GraphModule) -> list[fx.Node]:
    """Those of its inner graphs too, such as a checkpoint's."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node for each in graphs for node in each.nodes]


def is_plain_tensor(node: Any) -> bool:
    fake = value(node)
    return type(fake).__name__ == "FakeTensor" and fake.layout == torch.strided


def is_float_tensor(node: Any) -> bool:
    return is_plain_tensor(node) and dtype_name(value(node).dtype) in FLOATS


def is_mask(node: Any) -> bool:
    return is_plain_tensor(node) and value(node).dtype == torch.bool


def is_number(node: Any) -> bool:
    return isinstance(value(node), torch.SymInt | torch.SymFloat | int | float)


def subject_of(node: fx.Node) -> Any:
    """The first argument, however it was passed. An in-place call writes into it."""
    if node.target is tracing.call:
        return node.all_input_nodes[0]
    return node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("self"))


def shape(node: fx.Node) -> Shape:
    """As text: comparing symbolic sizes would add guards to the user's graph."""
    return tuple(map(str, value(node).shape))


def broadcasts_to(own: Shape, whole: Shape) -> bool:
    pairs = zip(own[::-1], whole[::-1], strict=False)
    return len(own) <= len(whole) and all(size in ("1", other) for size, other in pairs)


def without_ones(sizes: Shape) -> Shape:
    return tuple(size for size in sizes if size != "1")


def has_strides_of(node: fx.Node, other: fx.Node) -> bool:
    return str(value(node).stride()) == str(value(other).stride())


def _called_name(node: fx.Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    if node.target in _OURS:
        return _OURS[node.target]
    target: Any = getattr(node.target, "overloadpacket", node.target)
    home = getattr(target, "__module__", None) or ""
    trusted = home.partition(".")[0] in ("torch", "_operator", "builtins", "math")
    if node.op != "call_function" or not trusted or re.match(r"torch\._?ops\.(?!aten$)", home):
        return ""
    return str(getattr(target, "__name__", "")).removeprefix("special_").removeprefix("linalg_")


def name(node: fx.Node) -> str:
    """The same for `torch.relu`, `F.relu`, `x.relu` and `x.relu_`. Empty if it is not torch's."""
    called = _called_name(node)
    return _AUGMENTED.get(node.target) or called.strip("_")  # type: ignore[arg-type]


def _flag_position(node: fx.Node) -> int:
    """Where a function such as `F.relu` takes `inplace`. Past the end if it has no such flag."""
    names = list(signature(node.target).parameters) if isfunction(node.target) else []
    return names.index("inplace") if "inplace" in names else len(node.args)


def arguments(node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Without the `inplace` flag."""
    keywords = {name: value for name, value in node.kwargs.items() if name != "inplace"}
    return node.args[: _flag_position(node)], keywords


def writes_in_place(node: fx.Node) -> bool:
    called = _called_name(node)
    positional_flag = any(node.args[_flag_position(node) :][:1])
    return (
        node.target in _AUGMENTED
        or (called.endswith("_") and not called.endswith("__") and called not in ("and_", "or_"))
        or bool(node.kwargs.get("inplace"))
        or positional_flag
    )


def has_no_effect(node: fx.Node) -> bool:
    """Whether a region's earlier steps may be moved past it. When in doubt, they may not."""
    if node.op in ("placeholder", "get_attr") or isinstance(
        value(node), torch.SymInt | torch.SymFloat
    ):
        return True
    return name(node) in _WITHOUT_EFFECTS and not writes_in_place(node) and "out" not in node.kwargs


def is_idle_dropout(node: fx.Node) -> bool:
    given: dict[str, Any] = dict(zip(("input", "p", "training"), node.args, strict=False))
    given |= node.kwargs
    is_idle = given.get("p") == 0 or given.get("training", given.get("train")) is False
    return name(node) == "dropout" and is_idle


def is_alias(node: fx.Node) -> bool:
    """Whether it gives its argument's own values in their own order, and computes nothing."""
    source, called = subject_of(node), name(node)
    if node.all_input_nodes != [source] or writes_in_place(node):
        return False
    if not is_plain_tensor(node) or not is_plain_tensor(source):
        return False
    if called == "getitem":
        parts = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        if not all(type(part) is int or part in (None, ..., slice(None)) for part in parts):
            return False
    if called in _RESHAPING:
        is_alike = value(node).dtype == value(source).dtype
        return is_alike and without_ones(shape(node)) == without_ones(shape(source))
    is_idle = called == "contiguous" and has_strides_of(node, source)
    return is_idle or called in ("detach", "alias") or is_idle_dropout(node)


def is_fill(node: fx.Node) -> bool:
    return name(node) in _FILLS


def is_float_cast(node: fx.Node) -> bool:
    return (
        node.op == "call_method"
        and node.target in _CASTS
        and is_float_tensor(node)
        and (is_float_tensor(node.args[0]) or is_mask(node.args[0]))
        and value(node).device == value(node.args[0]).device
        and set(node.kwargs) <= {"dtype", "device", "other"}
        and not any(isinstance(arg, bool) for arg in node.args)
    )


def location(node: fx.Node) -> str | None:
    """The innermost line that is the user's, or else torch's."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(OUR_FOLDER)]
    own = [frame for frame in frames if not frame[0].startswith(LIBRARIES)] or frames
    return ":".join(own[-1]) if own else None
