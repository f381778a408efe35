"""The arguments of a generated program: views, of many layouts, that may share memory."""

import contextlib
import math
from dataclasses import dataclass, replace

import numpy as np
import torch

COUNT = 3
_SHAPES = [(5, 33), (4, 70), (17, 17), (2, 3, 40), (2, 4, 3, 9), (1, 48), (131,), (9, 1), (3, 0)]
_FLOATS = [torch.float32, torch.float16, torch.bfloat16]
_MODES = {
    "plain": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": None,  # It depends on the device.
}
_TIES = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 0.1, -0.3, 3.0, 100.0]
_SPECIALS = [math.inf, -math.inf, math.nan, 88.8, -88.8, -104.0, 2418.0, -2418.0, 6e4, -1e30, 3e38]


@dataclass(frozen=True)
class View:
    memory: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def end(self):
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum(max(size - 1, 0) * step for size, step in steps)


def _shape(random, full):
    by_row, by_column = (*full[:-1], 1), full[-1:]
    odd = tuple(random.choice([1, size]) for size in full)
    return random.choices([full, by_row, by_column, (), odd], [10, 2, 3, 1, 1])[0]


def _strides(random, shape):
    order, strides, step = list(range(len(shape))), [0] * len(shape), 1
    kind = random.choices(["plain", "permuted", "padded", "stepped", "expanded"], [8, 3, 2, 1, 1])[
        0
    ]
    if kind == "permuted":
        random.shuffle(order)
    step = 2 if kind == "stepped" else 1
    for dimension in reversed(order):
        strides[dimension] = step
        step *= max(shape[dimension], 1) + (kind == "padded")
    if kind == "expanded" and shape:
        strides[random.randrange(len(shape))] = 0
    return tuple(strides)


def _values(generator, count, data):
    values = generator.standard_normal(count)
    if data == "ordinary":
        return values
    if data == "small":
        return values * 1e-5
    values *= np.where(generator.random(count) < 0.3, 10.0 ** generator.uniform(-8, 4, count), 1)
    values = np.where(generator.random(count) < 0.3, generator.choice(_TIES, count), values)
    is_special = generator.random(count) < (0.04 if data == "special" else 0)
    return np.where(is_special, generator.choice(_SPECIALS, count), values)


@dataclass(frozen=True)
class Arguments:
    """`data` is ordinary, small, wide (many sizes, and ties) or special (overflows, inf, NaN)."""

    views: tuple[View, ...]
    dtypes: tuple[torch.dtype, ...]
    needs_grad: tuple[bool, ...]
    number: float
    data: str
    seed: int
    mode: str = "plain"
    device: str = "cpu"

    @classmethod
    def drawn(cls, random):
        full, usual = random.choices(_SHAPES, [5] * 8 + [1])[0], random.choice([0, 0, 1, 2])
        dtypes = [_FLOATS[usual] if random.random() < 0.85 else random.choice(_FLOATS)]
        dtypes += [dtypes[0] if random.random() < 0.8 else random.choice(_FLOATS) for _ in (1, 2)]
        trains = random.random() < 0.4
        needs_grad = [trains and (k == 0 or random.random() < 0.6) for k in range(COUNT)]
        shapes = [full, _shape(random, full), _shape(random, full)]
        views = tuple(View(k, shape, (), 0) for k, shape in enumerate(shapes))
        made = cls(views, tuple(dtypes), tuple(needs_grad), 1.5, "ordinary", random.getrandbits(32))
        mode = random.choices(list(_MODES), [7, 1, 1, 1])[0]
        return replace(made, mode=mode).laid_out(random)

    def context(self):
        mode = _MODES[self.mode]
        return mode() if mode else torch.autocast(self.device, torch.bfloat16)

    def laid_out(self, random):
        """The same shapes, with other strides and other aliases."""
        views = []
        for k, view in enumerate(self.views):
            memory = random.randrange(k + 1) if random.random() < 0.2 else k
            strides = _strides(random, view.shape)
            views.append(View(memory, view.shape, strides, random.choice([0, 0, 0, 1, 5])))
        return replace(self, views=tuple(views))

    def resized(self, random):
        def resize(view):
            return replace(view, shape=tuple(size + 3 * (size > 1) for size in view.shape))

        return replace(self, views=tuple(map(resize, self.views))).laid_out(random)

    def make(self, widen=False):
        """The leaves, the memory that the program may write, and the program's arguments."""
        generator, size = np.random.default_rng(self.seed), max(view.end for view in self.views)
        leaves = [torch.tensor(_values(generator, size, self.data)).to(d) for d in self.dtypes]
        leaves = [
            (leaf.double() if widen else leaf).to(self.device).requires_grad_(wanted)
            for leaf, wanted in zip(leaves, self.needs_grad, strict=True)
        ]
        memory = [leaf.clone() for leaf in leaves]
        made = {v: memory[v.memory].as_strided(v.shape, v.strides, v.offset) for v in self.views}
        return leaves, memory, [*(made[view] for view in self.views), self.number]
