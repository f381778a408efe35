"""What a user would write by hand: an op's plain formulation under `triton.autotune`."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from autoselect import ops
from autoselect.backends import backend_for
from autoselect.backends.triton_source import define
from autoselect.formula import text, tree

_SOURCE = """\
def plain(out, first, second, count, columns, BLOCK: tl.constexpr):
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        index = block * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(first + index, mask=index < count).to(tl.float32)
        y = {second}
        tl.store(out + index, {formula}, mask=index < count)
"""
_MAX_ASCEND_GRID = 65535


def autotuned(name: str, given: list[torch.Tensor]) -> Callable[..., torch.Tensor]:
    """The plain formulation is the op's first variant."""
    definition = getattr(ops, name)._definition.usual
    formula = definition.formula_in_float32(next(iter(definition.variants)))
    place = "index // columns" if name == "normalise" else "index"
    second = f"tl.load(second + {place}, mask=index < count).to(tl.float32)" if given[1:] else "x"
    names: dict[str, Any] = {"tl": tl}
    for called in (node.value for node in tree.walk(formula) if node.op == "library"):
        names[called] = backend_for(given[0].device).library_function(called)
    spelled = text.statements(formula, "xy", temporaries=None)[1].replace("libdevice.", "")
    configs = [triton.Config({"BLOCK": block}) for block in (256, 1024, 2048, 4096)]
    function = define(_SOURCE.format(second=second, formula=spelled), "plain", names)
    kernel = triton.autotune(configs, key=["count"])(triton.jit(function))
    limit = _MAX_ASCEND_GRID if given[0].device.type == "npu" else 2**31 - 1

    def run(*operands: torch.Tensor) -> torch.Tensor:
        out, count = torch.empty_like(operands[0]), operands[0].numel()
        launch = kernel[lambda meta: (min(triton.cdiv(count, meta["BLOCK"]), limit),)]
        launch(out, operands[0], operands[-1], count, out.shape[-1])
        return out

    return run
