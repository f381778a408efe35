"""Every op by name."""

from autoselect.catalogue import built_in, row_ops
from autoselect.catalogue.definition import Definition
from autoselect.core.errors import InputError

BUILT_IN: dict[str, Definition] = {
    op.name: op
    for module in (built_in, row_ops)
    for op in vars(module).values()
    if isinstance(op, Definition)
}
# The latest of each name, with the object that its user calls.
_users: dict[str, tuple[Definition, object]] = {}


def register(op: Definition, called_as: object) -> None:
    _users[op.name] = op, called_as


def users_op(name: str) -> object:
    """Pickles call this."""
    if name not in _users:
        raise InputError(f"this needs your own op {name!r}; import the module that defines it")
    return _users[name][1]


def definitions() -> list[Definition]:
    """The built-in ops, then the user's."""
    return [*BUILT_IN.values(), *(op for op, _ in _users.values())]


def by_name() -> dict[str, Definition]:
    """A user's op takes the name from a built-in one."""
    return {op.name: op for op in definitions()}


def op_computing(primitive: str, by_row: bool = False) -> Definition:
    return next(op for op in BUILT_IN.values() if (op.primitive, op.by_row) == (primitive, by_row))


def ops_with_alias(name: str) -> list[Definition]:
    return [op for op in BUILT_IN.values() if name in op.aliases]
