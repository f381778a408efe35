"""A user's reference may read a value that is no argument, and that value may change."""

import functools
import math
import sys
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from autoselect import Op, autoselect
from autoselect.op.outside_values import MAX_WATCHED, OutsideValues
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


PLACES = {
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


def runs_a_kernel(function, x):
    return bool(calls(watched(function, x)[1]))


@pytest.mark.parametrize("place", PLACES)
def test_reference_runs_while_a_value_that_it_reads_differs(place, kernels_win):
    reference, change = PLACES[place]()
    op, x = Op("changing", reference), torch.randn(99)
    for scale in (2.0, 2.0, 2.0, 3.0, 2.0):
        change(scale)
        assert_close(op(x), swish(x, scale))
        assert runs_a_kernel(op, x) == (scale == 2.0)


def test_changed_value_takes_effect_in_decorated_code(kernels_win):
    reference, change = in_a_cell()
    op, x = Op("changing", reference), torch.randn(99)
    decorated = autoselect(lambda x: op(x).relu() + 1)
    for scale in (2.0, 3.0):
        change(scale)
        assert_close(decorated(x), swish(x, scale).relu() + 1)
        assert runs_a_kernel(decorated, x)


def test_reference_that_names_only_libraries_has_nothing_to_watch():
    assert not OutsideValues(F.softsign, lambda x: abs(x) * math.pi / F.relu(x), None).exist


def test_reference_that_can_reach_too_much_is_never_trusted():
    table = list(range(MAX_WATCHED))
    assert OutsideValues(lambda x: x * table[3]).may_have_changed()
