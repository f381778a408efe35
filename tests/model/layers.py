"""Small models in the shape of real ones, and what `explain` says of a call."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

from autoselect import explain

WIDTH = 64


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = Norm(), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Stack(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def watched(function, *args, **kwargs):
    with explain() as seen:
        result = function(*args, **kwargs)
    return result, seen


def calls(seen):
    return sum((Counter({region.subject: region.calls}) for region in seen.regions), Counter())


def traces():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def graphs_of(function, *args):
    """How many graphs a user's own `torch.compile` makes of a call."""
    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph.forward)(*args)
    return len(graphs)


def replica_of(module, moved):
    """As `DataParallel` makes one, which needs devices. `moved` gives a weight's copy."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(replica, name, replica_of(child, moved))
    for name, weight in module.named_parameters(recurse=False):
        setattr(replica, name, moved(weight))
    return replica
