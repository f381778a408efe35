"""What a trial run of a model gives: its tensors, and their gradients."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoselect.core.autograd import steps_behind
from autoselect.core.errors import InputError
from autoselect.core.torch_internals import leaves_of


def tensors_in(output: Any) -> list[Tensor]:
    found = []
    for leaf in leaves_of(output):
        if isinstance(leaf, Tensor | float):
            found.append(
                torch.as_tensor(leaf, dtype=torch.float64) if isinstance(leaf, float) else leaf
            )
        elif dataclasses.is_dataclass(leaf):
            found += tensors_in(vars(leaf))
    return found


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().to("cpu", copy=True) for x in tensors]


def leaves_behind(outputs: Sequence[Tensor]) -> dict[int, Tensor]:
    """The tensors that `backward` would give a gradient to, by identity."""
    leaves = (step.variable for step in steps_behind(outputs) if hasattr(step, "variable"))
    return {id(leaf): leaf for leaf in leaves}


def gradients_of(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
    """Of a sum of the outputs with random weights, which are the same in each run."""
    outputs = [x for x in outputs if x.requires_grad]
    if not outputs or not leaves:
        raise InputError(
            "gradients=True needs an output that depends on a weight or an input with requires_grad"
        )
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randn(x.shape, generator=generator, device="cpu") for x in outputs)
    # Rounded so that 16 bits hold them, and a run in float32 gets the same.
    weights = [(w * 16).round().add(0.5).div(16).to(x) for w, x in zip(drawn, outputs, strict=True)]
    found = torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
    return [x.to_dense() for x in found]
