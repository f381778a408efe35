"""Why a region goes no further, in words that say what its user could do."""

from collections.abc import Iterator

import torch
from torch import fx

from autoselect.catalogue import tracing
from autoselect.core.dtypes import FLOATS, dtype_name
from autoselect.region import graph
from autoselect.region.readers.call import NotFusable
from autoselect.region.roundings import MOVING, reads_values
from autoselect.region.torch_calls import is_readable

MAX_STEPS, MAX_OPERANDS, MAX_RESULTS = 48, 12, 4

TOTAL = "a sum or mean of everything is a region's last step. Do the maths before it"
SHARED = (
    "other code reads the region's result too, and a region has one result in training, or if it "
    f"reduces, and otherwise {MAX_RESULTS}. Read it later, or compute it twice"
)
OTHER_SHAPE = (
    "it works on another shape. If that is the smaller, it costs little; if it is the larger, the "
    "region's steps would be repeated"
)
WRITTEN_BETWEEN = "a write or a call with effects comes between. Move that out of the maths"
TOO_LONG = f"a region has at most {MAX_STEPS} steps and {MAX_OPERANDS} operands"
UNSAFE_WRITE = "it writes into memory that other code may read meanwhile. Write it out of place"
NO_GRADIENT = "it passes no gradient on to an operand that needs one"
ALONE = "an op that cannot be traced, and has only fits or implementations, runs alone"
ONE_STEP = "one step of plain arithmetic is already one pass through memory"
_LIBRARY = (*graph.CONTRACTIONS, "conv3d", "scaled_dot_product_attention")


def step_name(node: fx.Node) -> str:
    if node.target is tracing.call:
        return tracing.op_for(str(node.args[0])).name
    name = str(node.args[1]) if node.target is getattr else graph.name(node).removeprefix("first_")
    return name or getattr(node.target, "__name__", str(node.target))


def why_no_step(node: fx.Node, refusal: NotFusable) -> str:
    name, result = graph.name(node), graph.value(node)
    if str(refusal):
        return str(refusal)
    if name in _LIBRARY:
        return "matrix products, convolutions and attention stay with torch's libraries"
    if name in (*graph.MAY_BE_VIEWS, *MOVING, "cat", "stack", "clone"):
        return "it moves or converts data. Do that before the maths or after it"
    if isinstance(result, torch.Tensor) and dtype_name(result.dtype) not in (*FLOATS, "bool"):
        return f"no kernel takes {dtype_name(result.dtype)}"
    if is_readable(name):
        return (
            "no kernel takes these arguments, as for a dimension but the last, or integer operands"
        )
    return "no kernel computes it. Keep the maths on one side of it, or write it in simpler calls"


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """The steps that take a value, past those that only pass it on or ask for its size."""
    for user in node.users:
        if graph.is_alias(user):
            yield from readers(user)
        elif user.op != "output" and reads_values(user):
            yield user
