"""Regions and kernels taken through a Triton backend. The CUDA and Ascend tests share these."""

import math

import torch
import torch.nn.functional as F

from autoselect.backends.layout import analyse
from autoselect.backends.protocol import default_settings
from autoselect.model import partition, rewriting
from autoselect.model.normalising import normalise
from autoselect.region.call import Call
from autoselect.region.subject import RegionSubject
from autoselect.region.training import TrainingSubject
from autoselect.selection.recipe import AS_WRITTEN
from tests.candidates import build
from tests.processes import ROOT

ATTENTION = ROOT / "examples" / "attention.py"


def gpt2_gelu(x):
    inner = math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
    return 0.5 * x * (1.0 + torch.tanh(inner))


def rms_norm(x, weight):
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


# name: (function, the shapes of its arguments)
REGIONS = {
    "gelu": (gpt2_gelu, [(37, 300)]),
    "swiglu": (lambda a, b: F.silu(a) * b, [(37, 300), (37, 300)]),
    "rms_norm": (rms_norm, [(37, 300), (300,)]),
    "normalize": (lambda x: F.normalize(x, dim=-1), [(37, 300)]),
    "broadcast": (lambda x, r, s: torch.relu(x / r - 1) * s, [(37, 300), (37, 1), ()]),
    "attention": (lambda x, mask: (x * 0.125 + mask).softmax(-1), [(2, 3, 5, 300), (2, 1, 5, 300)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x * 2, (300,), w, b), [(37, 300), (300,), (300,)]),
}


def region_operands(name, dtype, requires_grad=False):
    generator = torch.Generator().manual_seed(1)
    made = [(torch.rand(shape, generator=generator) + 0.5).to(dtype) for shape in REGIONS[name][1]]
    return [x.requires_grad_(requires_grad) for x in made]


def region_of(function, given):
    """The one region in a function, and its operands."""
    found = []

    def capture(module, inputs):
        normalise(module.graph)
        [chain] = partition.find_chains(module.graph)
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        found.append(
            (rewriting.region_in(chain), [inputs[placeholders.index(n)] for n in chain.operands])
        )
        return module.forward

    torch.compiler.reset()
    torch.compile(function, backend=capture, dynamic=False)(*given)
    [only] = found
    return only


def compiled_product_and_sum(backend):
    region, operands = region_of(lambda a, b, c: (a * b + c).abs(), torch.randn(3, 4096).unbind())
    subject = RegionSubject(region, Call(backend, operands, analyse(operands), "default"))
    [built] = build(subject, ["abs=builtin"])
    return built.kernel.compiled(subject.layout, default_settings(subject.launch_space))


def training_subject(backend, name, dtype):
    return _training_subject(backend, REGIONS[name][0], region_operands(name, dtype, True))


def _training_subject(backend, function, given):
    region, operands = region_of(function, given)
    return TrainingSubject(
        region, Call(backend, operands, analyse(operands, region.reduces), "default")
    )


def safe_formulation(subject):
    """Built from variants that are safe everywhere, so that none needs the gate."""
    picks = {
        "gelu_tanh": "polynomial",
        "silu": "polynomial",
        "relu": "propagating",
        "normalise": "reciprocal",
        "softmax": "online",
        "layer_norm": "corrected",
        "log_softmax": "three_pass",
        "round": "by_addition",
    }
    name = ", ".join(f"{op}={picks.get(op, 'builtin')}" for op in subject.region.axes.values())
    [built] = build(subject, [name or AS_WRITTEN])
    return subject.function(
        built, default_settings(subject.launch_space), subject.operands, subject.layout
    )


def launch_region(backend, name, dtype):
    """Runs the forward and backward kernels, and counts the launches."""
    return launch_with_gradients(backend, REGIONS[name][0], region_operands(name, dtype, True))


def launch_with_gradients(backend, function, given):
    subject = _training_subject(backend, function, given)
    safe_formulation(subject)(*subject.operands).sum().backward()
    return len(backend.api.events)
