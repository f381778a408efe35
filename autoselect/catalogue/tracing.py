"""How a user's op appears in a traced graph: as one node, which any compiler can expand."""

import weakref

import torch

from autoselect.catalogue.definition import Definition
from autoselect.formula.fingerprint import callable_digest

_ops: "weakref.WeakValueDictionary[str, Definition]" = weakref.WeakValueDictionary()

_library = torch.library.Library("autoselect", "FRAGMENT")
_library.define("call(str op, Tensor[] operands, Scalar[] numbers) -> Tensor")


def op_for(token: str) -> Definition:
    return _ops[token]


def _expand(token: str, operands: list[torch.Tensor], numbers: list[float]) -> torch.Tensor:
    return op_for(token).incumbent(*operands, *numbers)


_library.impl("call", _expand, "CompositeImplicitAutograd")
call = torch.ops.autoselect.call.default


def token_for(op: Definition) -> str:
    """It holds the reference's digest, because Inductor caches compiled graphs by their text."""
    stem = f"{op.name}:{callable_digest(op.reference)}"
    token = next(f"{stem}:{n}" for n in range(len(_ops) + 1) if f"{stem}:{n}" not in _ops)
    _ops[token] = op
    return token
