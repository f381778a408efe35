"""Every op by name."""

import importlib
from typing import Any, Protocol

from autoselect.catalogue.definition import Definition
from autoselect.errors import InputError


class Registered(Protocol):
    """An `Op`, as far as the layers below it need to know."""

    _definition: Definition


# A user's op could never take one of these names on the command line. Later built-ins give way to
# a user's op, since programs that were written before them may use their names.
FIRST_BUILT_INS = (
    *("abs", "div", "exp", "exp2", "gelu", "gelu_tanh", "log", "log2", "maximum", "minimum"),
    *("normalise", "relu", "rsqrt", "sigmoid", "silu", "sqrt", "tanh"),
)

_built_in: dict[str, Any] = {}
_users: dict[str, Any] = {}


def register(op: Registered) -> None:
    (_built_in if op._definition.built_in else _users)[op._definition.name] = op


def built_in_ops() -> dict[str, Any]:
    importlib.import_module("autoselect.ops")  # Its records register themselves.
    return _built_in


def registered_ops() -> dict[str, Any]:
    """The built-in ones, then the latest of each of the user's."""
    return built_in_ops() | {n: op for n, op in _users.items() if n not in FIRST_BUILT_INS}


def users_op(name: str) -> Any:
    if name not in _users:
        raise InputError(f"this needs your own op {name!r}; import the module that defines it")
    return _users[name]


def definitions() -> list[Definition]:
    """Also of the built-in ops whose names a user's have taken."""
    ops = dict.fromkeys([*built_in_ops().values(), *registered_ops().values()])
    return [op._definition for op in ops]


def op_computing(primitive: str, by_row: bool = False) -> Definition:
    ops: list[Definition] = [op._definition for op in built_in_ops().values()]
    return next(op for op in ops if (op.primitive, op.by_row) == (primitive, by_row))


def ops_spelled(name: str) -> list[Definition]:
    return [op for op in definitions() if name in op.spellings]
