"""What torch's functions, and a tensor's methods and attributes, give."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from autoselect.formula.scope import UNKNOWN
from autoselect.tools.advice.host.values import (
    Axes,
    Dotted,
    Number,
    Size,
    Table,
    Tensor,
    Variables,
    as_number,
    operated,
)
from autoselect.tools.advice.stated import Type, type_named

DEVICE = Dotted("torch.device")
_INTEGER = Number(int)
_CASTS = {name: name for name in ("long", "int", "short", "float", "half", "double", "bool")}
_CASTS |= {"bfloat16": "bfloat16", "char": "int8", "byte": "uint8"}
_OF_A_SHAPE = ("empty", "zeros", "ones", "rand", "randn")
_THE_SAME = ("clone", "detach", "cuda", "npu", "cpu")
_IN_ORDER = ("flatten", "squeeze", "unsqueeze")
_OF_THE_SAME_DTYPE = ("t", "transpose", "permute", "expand", "expand_as", "narrow", "repeat")


def as_tensor(value: object) -> Tensor:
    """Of something that is used as one."""
    return replace(value, is_certain=True) if isinstance(value, Tensor) else Tensor()


def _shape(tensor: Tensor) -> tuple[object, ...] | Axes:
    if tensor.shape is not None:
        return tensor.shape
    middle = Size.WIDTH if tensor.leading is Size.WIDTH else Size.SHAPE
    return Axes(*(Number(int, size, True) for size in (tensor.leading, middle, Size.WIDTH)))


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    shape = _shape(tensor)
    if not isinstance(shape, Axes):
        return tensor
    return replace(tensor, shape=(shape.first,) if rank == 1 else shape.unpacked(rank))


def _strides(tensor: Tensor) -> object:
    last = 1 if tensor.has_unit_stride else _INTEGER
    if tensor.shape:
        return (*[_INTEGER] * (len(tensor.shape) - 1), last)
    return Axes(_INTEGER, _INTEGER, last)


def _count(tensor: Tensor) -> object:
    if tensor.shape is None:
        return Number(int, tensor.leading)
    count: object = 1
    for size in tensor.shape:
        count = operated(ast.Mult(), count, size)
    return count


def item(owner: object, index: object) -> object:
    match owner, index:
        case Table(items, rest), str():
            return items.get(index, rest or UNKNOWN)
        case tuple(items), int(place) if -len(items) <= place < len(items):
            return items[place]
        case Axes(first, middle, last), int(place):
            return {0: first, -1: last}.get(place, middle)
        case Tensor(dtype=dtype, is_certain=True), _:
            return Tensor(dtype)
    is_of_integers = isinstance(owner, Axes) or (
        isinstance(owner, tuple) and all(as_number(each).kind is int for each in owner)
    )
    return _INTEGER if is_of_integers and as_number(index).kind is int else UNKNOWN


def sliced(owner: object, start: object, stop: object) -> object:
    if isinstance(owner, Axes):
        first, last = (owner.first, owner.last)
        return Axes(
            first if start is None else _INTEGER, _INTEGER, last if stop is None else _INTEGER
        )
    if isinstance(owner, tuple) and isinstance(start, int | None) and isinstance(stop, int | None):
        return owner[start:stop]
    return item(owner, None)


def attribute(owner: object, name: str) -> object:
    tensor = as_tensor(owner)
    match name:
        case "shape":
            return _shape(tensor)
        case "dtype":
            return tensor.dtype or UNKNOWN
        case "device":
            return DEVICE
        case "ndim":
            return Number(int, Size.FIXED) if tensor.shape is None else len(tensor.shape)
        case "T" | "mT" if tensor.dtype:
            return Tensor(tensor.dtype)
    return UNKNOWN


def _sizes(arguments: Sequence[object], rest: Size = Size.SHAPE) -> tuple[object, ...] | None:
    """Of `f(a, b)` or `f((a, b))`. A first size of -1 follows `rest`."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple):
        arguments = arguments[0]
    elif len(arguments) < 2 and not (arguments and as_number(arguments[0]).kind is int):
        return None
    if any(as_number(size).size is Size.BATCH for size in arguments):
        rest = Size.SHAPE
    return tuple(
        Number(int, Size.SHAPE if place else rest)
        if size == -1
        else size
        if type(size) is int
        else Number(int, as_number(size).size)
        for place, size in enumerate(arguments)
    )


def _dtype(keywords: Variables, otherwise: Type | None) -> Type | None:
    given = keywords.get("dtype")
    return otherwise if given is None else given if isinstance(given, Type) else None


def _new(name: str, arguments: Sequence[object], keywords: Variables, dtype: Type | None) -> Tensor:
    if name not in (*_OF_A_SHAPE, "full", "arange") or keywords.keys() & {"memory_format", "out"}:
        return Tensor(_dtype(keywords, dtype))
    shape = _sizes(arguments[:1] if name == "full" else arguments)
    if name == "arange":
        shape = _sizes([(arguments[0] if len(arguments) == 1 else UNKNOWN,)])
    return Tensor(_dtype(keywords, dtype), shape, is_contiguous=True, has_unit_stride=True)


def _copy(tensor: Tensor, keywords: Variables, dtype: Type | None) -> Tensor:
    """It has the strides of a contiguous tensor, and of no other for certain."""
    is_dense = tensor.is_contiguous and "memory_format" not in keywords
    dtype = _dtype(keywords, dtype)
    return replace(tensor, dtype=dtype, is_contiguous=is_dense, has_unit_stride=is_dense)


def of_torch(name: str, arguments: Sequence[object], keywords: Variables) -> object:
    if name == "device":
        return DEVICE
    if name.endswith("_like") and arguments:
        model = as_tensor(arguments[0])
        return _copy(model, keywords, model.dtype)
    if name in (*_OF_A_SHAPE, "full", "arange") or isinstance(keywords.get("dtype"), Type):
        # The default float can be set, so only a range of integers has a dtype without one.
        is_whole = name == "arange" and {as_number(each).kind for each in arguments} == {int}
        is_whole = is_whole and not keywords.keys() & {"end", "step", "out"}
        return _new(name, arguments, keywords, Type("i64") if is_whole else None)
    return UNKNOWN


def _moved(tensor: Tensor, arguments: Sequence[object], keywords: Variables) -> Tensor:
    dtype = tensor.dtype
    for each in (*arguments, keywords.get("other", DEVICE)):
        if isinstance(each, Tensor):
            dtype = each.dtype
        elif each != DEVICE and not isinstance(each, str | bool):
            dtype = each if isinstance(each, Type) else None
    return _copy(tensor, keywords, dtype)


def _reshaped(
    tensor: Tensor, name: str, arguments: Sequence[object], keywords: Variables
) -> Tensor:
    shape = _sizes(arguments, as_number(_count(tensor)).size)
    only = arguments[0] if len(arguments) == 1 else keywords.get("dtype")
    dtype = tensor.dtype
    if name == "view" and shape is None and not isinstance(only, Axes):  # It takes a dtype too.
        dtype = only if isinstance(only, Type) else None
    return Tensor(dtype, shape, Size.SHAPE, tensor.is_contiguous, tensor.is_contiguous)


def method(owner: object, name: str, arguments: Sequence[object], keywords: Variables) -> object:
    tensor = as_tensor(owner)
    axes = [*arguments, *keywords.values()]
    if name in ("size", "stride"):
        whole = _shape(tensor) if name == "size" else _strides(tensor)
        return item(whole, axes[0] if isinstance(axes[0], int) else _INTEGER) if axes else whole
    if name in ("numel", "nelement"):
        return _count(tensor)
    if name in ("dim", "element_size"):
        return attribute(tensor, "ndim") if name == "dim" else Number(int, Size.FIXED)
    if name == "contiguous":
        return replace(tensor, is_contiguous=not axes, has_unit_stride=not axes)
    if name in _CASTS and not arguments:
        return _copy(tensor, keywords, type_named(_CASTS[name]))
    if name in ("to", "type_as"):
        return _moved(tensor, arguments, keywords)
    if name in _THE_SAME:
        return _copy(tensor, keywords, tensor.dtype)
    if name in ("view", "reshape"):
        return _reshaped(tensor, name, arguments, keywords)
    if name.removeprefix("new_") in (*_OF_A_SHAPE, "full", "tensor") and name.startswith("new_"):
        return _new(name.removeprefix("new_"), arguments, keywords, tensor.dtype)
    if name in (*_IN_ORDER, *_OF_THE_SAME_DTYPE):
        is_dense = tensor.is_contiguous and name in _IN_ORDER
        return Tensor(tensor.dtype, is_contiguous=is_dense, has_unit_stride=is_dense)
    return UNKNOWN


def length(value: object) -> object:
    return len(value) if isinstance(value, tuple) else item(_shape(as_tensor(value)), 0)
