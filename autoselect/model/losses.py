"""Takes some losses apart as torch itself does, so that their costly part can be a region."""

import inspect
import operator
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


def _split_cross_entropy(loss: fx.Node) -> None:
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


def _split_batch_mean(loss: fx.Node) -> None:
    given = inspect.signature(F.kl_div).bind(*loss.args, **loss.kwargs).arguments
    is_legacy = given.get("size_average") is not None or given.get("reduce") is not None
    if given.get("reduction") != "batchmean" or is_legacy or not graph.shape(given["input"]):
        return
    with loss.graph.inserting_before(loss):
        rows = loss.graph.call_method("size", (given["input"], 0))
        total = loss.graph.call_function(
            F.kl_div, (given.pop("input"),), given | {"reduction": "sum"}
        )
    rows.meta["example_value"], total.meta = graph.value(total.args[0]).size(0), dict(loss.meta)
    loss.target, loss.args, loss.kwargs = operator.truediv, (total, rows), {}


def split(dynamo_graph: fx.Graph) -> None:
    for node in list(dynamo_graph.nodes):
        if node.target is F.cross_entropy:
            _split_cross_entropy(node)
        elif node.target is F.kl_div:
            _split_batch_mean(node)
