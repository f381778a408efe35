"""A user's reference may read a value that is no argument, and that value may change."""

import functools
import math
import os
import sys
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from autoselect import Op, autoselect, ops
from autoselect.runtime.outside_values import LEAST_ELEMENTS, may_read_elsewhere
from tests.model.layers import calls, watched

SCALE = 2.0


def swish(x, scale):
    return x * torch.sigmoid(scale * x)


def by_global(x):
    return swish(x, SCALE)


@dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Swish(torch.nn.Module):
    scale = 2.0

    def forward(self, x):
        return swish(x, self.scale)


def in_a_global():
    return lambda x: by_global(x), functools.partial(setattr, sys.modules[__name__], "SCALE")


def in_a_cell():
    scale = 2.0

    def change(value):
        nonlocal scale
        scale = value

    return lambda x: swish(x, scale), change


def in_an_item(holder, key):
    return lambda x: swish(x, float(holder[key])), functools.partial(holder.__setitem__, key)


def in_an_attribute(holder):
    holder.scale = 2.0
    return lambda x: swish(x, holder.scale), functools.partial(setattr, holder, "scale")


def in_the_reference(module):
    return module, functools.partial(setattr, module, "scale")


def in_another_op():
    reference, change = in_a_cell()
    inner = Op("inner", reference)
    return lambda x: inner(x), change


def in_the_environment():
    def change(value):
        os.environ["SWISH_SCALE"] = str(value)

    return lambda x: swish(x, float(os.environ["SWISH_SCALE"])), change


def in_a_tensors_data():
    scale = torch.tensor(2.0)
    return lambda x: swish(x, scale.item()), scale.data.fill_


def in_the_choice_of_a_function():
    chosen = SimpleNamespace()

    def change(value):
        chosen.scaled = (lambda x: x + x) if value == 2 else (lambda x: x + x + x)

    return lambda x: x * ops.sigmoid(chosen.scaled(x)), change


PLACES = {
    "environment": in_the_environment,
    "data": in_a_tensors_data,
    "function": in_the_choice_of_a_function,
    "another op": in_another_op,
    "global of a helper": in_a_global,
    "cell": in_a_cell,
    "dict": lambda: in_an_item({"scale": 2.0}, "scale"),
    "list": lambda: in_an_item([1.0, 2.0], 1),
    "array": lambda: in_an_item(np.full(2, 2.0), 1),
    "namespace": lambda: in_an_attribute(SimpleNamespace()),
    "slot": lambda: in_an_attribute(Slotted()),
    "class": lambda: in_an_attribute(type("Settings", (), {})),
    "python module": lambda: in_an_attribute(ModuleType("users_settings")),
    "torch module": lambda: in_the_reference(Swish()),
}


@pytest.mark.parametrize("place", PLACES)
def test_reference_runs_while_a_value_that_it_reads_differs(place, kernels_win):
    reference, change = PLACES[place]()
    op, x = Op("changing", reference), torch.randn(LEAST_ELEMENTS)
    for scale in (2.0, 2.0, 2.0, 3.0, 2.0):
        change(scale)
        assert_close(op(x), swish(x, scale))
        assert ("changing" in calls(watched(op, x)[1])) == (scale == 2.0)


def test_changed_value_takes_effect_in_decorated_code(kernels_win):
    reference, change = in_a_cell()
    op, x = Op("changing", reference), torch.randn(99)
    decorated = autoselect(lambda x: op(x).relu() + 1)
    for scale in (2.0, 3.0):
        change(scale)
        assert_close(decorated(x), swish(x, scale).relu() + 1)
        assert calls(watched(decorated, x)[1])


def test_reference_that_names_only_libraries_has_nothing_to_watch():
    references = F.softsign, torch.tanh, lambda x, k=2: abs(x) * math.pi / F.relu(x * k)
    assert not any(map(may_read_elsewhere, references))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reference_that_depends_on_the_dtype_gives_its_own_values(dtype, favour):
    favour("lookup_table")

    def reference(x):
        return x * torch.rsqrt(x * x + torch.finfo(x.dtype).eps)

    op, x = Op("by_dtype", reference), torch.linspace(0, 0.01, 99).to(dtype)
    for function in (op, autoselect(lambda x: op(x)), autoselect(lambda x: op(x).relu())):
        assert_close(function(x), reference(x))
