"""Calls of Triton's functions, as tree nodes."""

import difflib
import sys
from typing import Any

from autoselect.core.dtypes import FLOATS
from autoselect.core.errors import MisspeltError, UnsupportedError
from autoselect.formula import primitives, tree
from autoselect.formula.scope import TritonName
from autoselect.formula.tree import Node, Operand, apply

# The primitives that Triton has under the same name, with the same arguments.
_SAME_NAME = (*primitives.TRITONS_OWN, "add", "sub", "mul")


def operand(value: object) -> Operand:
    if not isinstance(value, Node | int | float):
        raise UnsupportedError("it computes with something that is neither a value nor a number")
    return value


def _dtype(value: object) -> str:
    if not isinstance(value, TritonName) or value.leaf not in (*FLOATS, "int32"):
        raise UnsupportedError("it uses a dtype other than float32, float16, bfloat16 and int32")
    return value.leaf


def _cast(x: object, dtype: object, bitcast: object = False) -> Node:
    if not isinstance(x, Node):
        raise UnsupportedError("it casts a constant")
    if not bitcast:
        return tree.cast(x, _dtype(dtype))
    if {x.dtype, _dtype(dtype)} != {"float32", "int32"}:
        raise UnsupportedError("it has a bitcast other than between float32 and int32")
    return tree.node("bitcast", _dtype(dtype), [x])


def _extremum(name: str, x: object, y: object, propagate_nan: object = None) -> Node:
    propagates = isinstance(propagate_nan, TritonName) and propagate_nan.leaf == "ALL"
    return apply(f"{name}_nan" if propagates else name, operand(x), operand(y))


def _clamp(x: object, min: object, max: object, propagate_nan: object = None) -> Node:
    return _extremum("minimum", _extremum("maximum", x, min, propagate_nan), max, propagate_nan)


def _reduction(name: str, input: object, axis: object = None, *, keep_dims: object = False) -> Node:
    if axis not in (1, -1) or not keep_dims:
        raise UnsupportedError(f"a row is reduced as in tl.{name}(x, -1, keep_dims=True)")
    return apply(name, operand(input))


def _refuse_misspelling(function: TritonName) -> None:
    owner = sys.modules.get(function.path.rpartition(".")[0])
    # A device's own library stands in for libdevice at compile time, with more names.
    if owner is not None and not function.in_library and not hasattr(owner, function.leaf):
        close = difflib.get_close_matches(function.leaf, dir(owner), n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise MisspeltError(f"it calls {function.path}, which does not exist{hint}")


def call_primitive(
    function: TritonName, args: list[Any], keywords: dict[str, Any], of_rows: bool
) -> object:
    name = function.leaf
    try:
        if name in ("sum", "max") and of_rows:
            return _reduction(name, *args, **keywords)
        if name in ("to", "cast") and len(args) <= 2:
            return _cast(*args, **keywords)
        if name in ("maximum", "minimum"):
            return _extremum(name, *args, **keywords)
        if name == "clamp":
            return _clamp(*args, **keywords)
    except TypeError:
        raise UnsupportedError(f"it calls {name} with arguments that are not read") from None
    if not keywords and len(args) == 1:
        if name == "constexpr":
            return args[0]
        if name == "zeros_like" and isinstance(args[0], Node):
            return 0.0 if args[0].dtype in FLOATS else 0
        if name in primitives.LIBRARY and (function.in_library or name not in primitives.FUNCTIONS):
            return apply("library", operand(args[0]), value=name)
    if not keywords and name in _SAME_NAME and len(args) == primitives.PRIMITIVES[name].arity:
        return apply(name, *map(operand, args))
    _refuse_misspelling(function)
    raise UnsupportedError(f"it calls {function.path}")
