"""How a user's op appears in a traced graph: as one node, which any compiler can expand."""

import weakref
from typing import TYPE_CHECKING

import torch

from autoselect.formula.fingerprint import callable_digest

if TYPE_CHECKING:
    from autoselect.op.callable import Op

_ops: "weakref.WeakValueDictionary[str, Op]" = weakref.WeakValueDictionary()

_library = torch.library.Library("autoselect", "FRAGMENT")
_library.define("call(str op, Tensor[] operands) -> Tensor")


def op_for(token: str) -> "Op":
    return _ops[token]


def _expand(token: str, operands: list[torch.Tensor]) -> torch.Tensor:
    return op_for(token)._definition.incumbent(*operands)


_library.impl("call", _expand, "CompositeImplicitAutograd")
call = torch.ops.autoselect.call.default


def token_for(op: "Op") -> str:
    """It holds the reference's digest, because Inductor caches compiled graphs by their text."""
    stem = f"{op.name}:{callable_digest(op._definition.reference)}"
    token = next(f"{stem}:{n}" for n in range(len(_ops) + 1) if f"{stem}:{n}" not in _ops)
    _ops[token] = op
    return token
