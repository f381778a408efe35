"""The values of a graph whose last bit could become a whole step further on.

Those keep eager's bits: a logarithm one ULP low moves T5's position buckets. So they stay with
torch, unless a kernel computes them in the very same way.
"""

import operator
from typing import Any

import torch
from torch import fx

from autoselect.catalogue import tracing
from autoselect.core.errors import UnsupportedError
from autoselect.formula import terms, tree
from autoselect.formula.tree import Node
from autoselect.region import decompositions, graph, references
from autoselect.region.readers.pointwise import MASKS
from autoselect.region.torch_calls import JUMPING, is_readable

_names = str.split
# These do not read the last bits of a tensor.
_OF_SHAPE_OR_KIND = (
    *("size", "dim", "numel", "stride", "len", "storage_offset", "is_contiguous"),
    *("isnan", "isinf", "isfinite", "isposinf", "isneginf"),
    *(f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn")),
    *(f"new_{fill}" for fill in ("empty", "zeros", "ones", "full", "tensor")),
)
MOVING = _names("""
    to type type_as float half bfloat16 double cpu cuda npu detach getattr item as_tensor
    requires_grad setitem copy concat concatenate hstack vstack unbind unflatten unfold fold
    movedim moveaxis swapaxes swapdims select diagonal as_strided tensor_split split_with_sizes
    broadcast_to repeat repeat_interleave tile flip roll tril triu pad pixel_shuffle
    pixel_unshuffle gather take_along_dim index_select masked_select index_put index_copy
    index_add index_fill scatter scatter_add masked_scatter embedding view_as_real
    view_as_complex complex all_reduce all_gather_into_tensor reduce_scatter_tensor wait_tensor
    broadcast_tensors atleast_1d atleast_2d atleast_3d conj real imag
""")
_COMPUTING = _names("""
    scaled_dot_product_attention multi_head_attention_forward native_multi_head_attention
    transformer_encoder_layer_fwd conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    bilinear outer dot mv tensordot cdist cosine_similarity lstm gru lstm_cell gru_cell dropout
    dropout1d dropout2d dropout3d batch_norm group_norm instance_norm interpolate grid_sample
    cumsum cumprod prod var_mean std_mean topk sort subtract pos glu prelu cross_entropy
    binary_cross_entropy
""")
# IEEE arithmetic gives each of these one result.
_EXACT = _names("""
    add sub rsub mul multiply square neg negative abs absolute relu relu6 hardtanh minimum
    maximum min max clamp clip clamp_min clamp_max where masked_fill nan_to_num amax amin
    first_max first_min gather clone copy floor ceil trunc fix round sign remainder mod fmod
""")
_DIVIDING = ("div", "truediv", "divide", "true_divide", "reciprocal")
_CONTINUOUS = frozenset(
    (*graph.ALLOCATING, *graph.MAY_BE_VIEWS, *graph.CONTRACTIONS, *MOVING, *_COMPUTING)
)


def _parts(value: Any) -> list[Any]:
    is_several = isinstance(value, tuple | list)
    return [part for each in value for part in _parts(each)] if is_several else [value]


def _is_fine_grained(value: Any) -> bool:
    """Not an integer, a bool or an 8-bit float."""
    if isinstance(value, torch.Tensor):
        return (value.is_floating_point() or value.is_complex()) and value.dtype.itemsize > 1
    return isinstance(value, float | torch.SymFloat)


def _holds_floats(node: Any) -> bool:
    return any(map(_is_fine_grained, _parts(graph.value(node))))


def reads_values(node: fx.Node) -> bool:
    name = graph.name(node)
    return name not in _OF_SHAPE_OR_KIND and (name != "getattr" or _holds_floats(node))


def _writes(node: fx.Node) -> bool:
    return node.target is operator.setitem or graph.writes_in_place(node) or "out" in node.kwargs


def _destination(node: fx.Node) -> Any:
    return node.kwargs.get("out", graph.subject_of(node))


def _is_continuous(node: fx.Node) -> bool:
    """A step that we do not know may be a rounding."""
    if node.target is tracing.call:
        try:
            steps = tree.walk(references.formula(tracing.op_for(str(node.args[0]))))
        except UnsupportedError:
            return False
        return all(step.dtype != "bool" for step in steps)
    name = graph.name(node)
    if name in JUMPING or node.kwargs.get("rounding_mode"):
        return False
    is_known = name in _CONTINUOUS or is_readable(name) or "_pool" in name or name.endswith("_loss")
    return is_known or decompositions.is_continuous(node)


def _rounds(node: fx.Node) -> bool:
    if node.op == "output" or not any(map(_holds_floats, node.all_input_nodes)):
        return False
    if not _is_continuous(node):
        return True
    # Such as the indices of `x.max(-1)`, which nobody may want.
    is_wanted = node.users or _writes(node)
    return bool(is_wanted) and not _holds_floats(_destination(node) if _writes(node) else node)


def _memory(node: Any) -> Any:
    """The first value that lay in the same memory, as far as is known."""
    while isinstance(node, fx.Node) and (_writes(node) or graph.name(node) in graph.MAY_BE_VIEWS):
        node = _destination(node)
    return node


def feeding_roundings(nodes: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Each with a step that may round it."""
    feeding: dict[fx.Node, fx.Node] = {}
    memories: dict[fx.Node, fx.Node] = {}
    for node in filter(reads_values, reversed(nodes)):
        for memory in map(_memory, _parts(_destination(node)) if _writes(node) else ()):
            if isinstance(memory, fx.Node) and memory in memories:
                feeding[node] = memories[memory]
        passes_on = node in feeding and graph.name(node) not in graph.CONTRACTIONS
        if rounding := node if _rounds(node) else feeding[node] if passes_on else None:
            feeding |= dict.fromkeys(node.all_input_nodes, rounding)
            known = (m for m in map(_memory, node.all_input_nodes) if isinstance(m, fx.Node))
            memories |= dict.fromkeys(known, rounding)
    return feeding


def is_exact(node: fx.Node) -> bool:
    """Whether a kernel can give the very bits that torch does."""
    name = graph.name(node)
    if name in _DIVIDING:  # On a device, torch multiplies by a number's reciprocal.
        by_number = not all(map(graph.is_float_tensor, [*node.args, *node.kwargs.values()]))
        return not by_number or graph.value(node).device.type == "cpu"
    if name == "pow":
        return node.args[1:] == (2,)
    is_plain = name in _EXACT and "alpha" not in node.kwargs
    is_idle = graph.is_alias(node) or graph.is_fill(node) or graph.is_float_cast(node)
    return is_plain or is_idle or name in MASKS


def exactly(step: Node) -> Node:
    """The reading of an exact call, with its divisions correctly rounded."""

    def change(node: Node) -> Node:
        is_division = terms.primitive_of(node) == "div"
        return tree.node("div_rn", node.dtype, node.args) if is_division else node

    return tree.transform(step, change)
