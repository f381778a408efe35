"""Takes `F.cross_entropy` apart as torch itself does, so that its log_softmax can be a region."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autoselect.region import graph

NAME = "cross_entropy"
LIMITS = "it is taken only with classes along the last dimension, index targets and no smoothing"


def _can_split(given: dict[str, Any], loss: fx.Node) -> bool:
    logits, target = graph.value(given["input"]), graph.value(given["target"])
    is_plain = graph.is_float_tensor(given["input"]) and logits.dim() <= 2
    # If it is symbolic, asking makes Dynamo guard the answer.
    smoothing = graph.value(given.get("label_smoothing", 0))
    if not is_plain or target.is_floating_point() or smoothing != 0:
        return False
    # Autocast widens the logits first on the CPU. On a device it widens only their log_softmax.
    return bool(logits.dtype == graph.value(loss).dtype or logits.device.type == "cpu")


def _split(loss: fx.Node) -> None:
    given = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs).arguments
    if not _can_split(given, loss):
        return
    logits, result = given.pop("input"), graph.value(loss)
    given.pop("label_smoothing", None)
    like = graph.value(logits)

    def described(node: fx.Node) -> fx.Node:
        fake = like.new_empty(like.shape, dtype=result.dtype)
        fake.requires_grad_(result.requires_grad and like.requires_grad)
        node.meta = {**loss.meta, "example_value": fake}
        return node

    with loss.graph.inserting_before(loss):
        if like.dtype != result.dtype:
            logits = described(loss.graph.call_method("to", (logits, result.dtype)))
        logarithms = described(loss.graph.call_function(torch.log_softmax, (logits, -1)))
    loss.target, loss.args, loss.kwargs = F.nll_loss, (logarithms,), given


def split_cross_entropy(dynamo_graph: fx.Graph) -> None:
    for node in list(dynamo_graph.nodes):
        if node.target is F.cross_entropy:
            _split(node)
