"""What a graph changes besides its results, seen in the ATen ops that run while it is traced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from autoselect.core import torch_internals
from autoselect.region import graph

# A random op draws nothing if one of these is 0 or False.
_SWITCHES = ("dropout_p", "train", "training")


@dataclass
class Effects:
    written: list[torch.Tensor] = field(default_factory=list)
    #: The tensors that were given other memory, as by `x.data = y`.
    replaced: list[torch.Tensor] = field(default_factory=list)
    is_random: bool = False

    def see(self, op: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        given, written = torch_internals.arguments_of(op, args, keywords)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.is_random |= all(given.get(name, True) for name in _SWITCHES)
        if given.get("training"):  # A batch norm does not declare that it writes these.
            written += [given.get("running_mean"), given.get("running_var")]
        tensors = [x for x in torch_internals.leaves_of(written) if isinstance(x, torch.Tensor)]
        self.written += tensors
        if op.overloadpacket is torch.ops.aten.set_:
            self.replaced += tensors

    def replace_an_input(self, module: fx.GraphModule) -> bool:
        return any(x is given for x in self.replaced for given in _inputs(module))

    def show_outside(self, module: fx.GraphModule) -> bool:
        """Whether running the graph twice could differ from running it once."""
        if self.is_random or any(map(_may_do_anything, graph.nodes_within(module))):
            return True
        memory = set(map(_memory_of, self.written))
        return any(_memory_of(x) in memory for x in _inputs(module))


def _inputs(module: fx.GraphModule) -> list[torch.Tensor]:
    values = (graph.value(n) for n in module.graph.nodes if n.op in ("placeholder", "get_attr"))
    return [x for x in values if isinstance(x, torch.Tensor)]


def _memory_of(x: torch.Tensor) -> object:
    """None stands for all tensors that are not simply one storage."""
    return x.untyped_storage() if graph.is_plain_tensor(x) else None


def _may_do_anything(node: fx.Node) -> bool:
    """Such as a collective, or a custom op."""
    home = getattr(node.target, "__module__", None) or ""
    return home.startswith("torch.distributed") or torch_internals.is_foreign_op(node.target)
