"""Everything that a caller can see of one call."""

from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes


@dataclass
class Observation:
    """`facts` must equal eager's. `values` must be close to eager's."""

    facts: dict = field(default_factory=dict)
    values: dict = field(default_factory=dict)

    def record(self, name, tensors):
        for k, tensor in enumerate(tensors):
            self.facts[f"{name} {k}"] = tensor is not None and (tensor.dtype, tensor.shape)
            if tensor is not None:
                self.values[f"{name} {k}"] = tensor.detach()


def _aliasing(tensors):
    """For each, the first that it is, the first whose memory it shares, and where it starts."""
    memory = [x.untyped_storage()._cdata for x in tensors]
    names = list(map(id, tensors))
    return [
        (names.index(id(x)), memory.index(memory[k]), x.storage_offset())
        for k, x in enumerate(tensors)
    ]


def _gradients(results, leaves, create_graph):
    results = [x for x in results if x.requires_grad]
    if not results:
        return []
    # Multiples of 1/8, which every dtype holds exactly.
    weights = [((torch.arange(x.numel()) % 13 - 4) / 8).view(x.shape).to(x) for x in results]
    return torch.autograd.grad(
        results, leaves, weights, create_graph=create_graph, materialize_grads=True
    )


def observe(function, arguments, order, widen=False, before_backward=lambda: None):
    """With derivatives up to `order`."""
    with _disable_current_modes():  # The oracle's modes change the program, and not its inputs.
        leaves, memory, given = arguments.make(widen)
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    seen, stage = Observation(), "forward"
    try:
        with arguments.context():
            results = function(*given)
        seen.record("result", results)
        seen.facts["strides"] = [x.stride() for x in results if x.numel()]
        seen.facts["requires_grad"] = [x.requires_grad for x in results]
        seen.facts["aliasing"] = _aliasing([*given[:-1], *results])
        seen.facts["written"] = [x._version > 0 for x in memory]
        seen.record("memory", memory)
        before_backward()
        for stage in ["gradient", "second derivative"][:order]:
            results = _gradients(results, leaves, create_graph=order == 2 and stage == "gradient")
            seen.record(stage, results)
    except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        seen.facts["raised"] = stage, type(error)
        if stage == "forward":
            seen.record("memory", memory)
    return seen
