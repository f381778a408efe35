"""The gate, applied to what Huawei's compiler makes of a variant. It never picks a winner."""

from collections.abc import Sequence

import torch

from autoselect.backends import triton_source
from autoselect.backends.layout import layout_of
from autoselect.backends.targets import a3
from autoselect.backends.targets.hivm.machine import Kernel
from autoselect.backends.targets.hivm.memory import OutOfBoundsError
from autoselect.catalogue.definition import Definition
from autoselect.core.tolerance import Tolerance
from autoselect.formula.program import Program
from autoselect.precision import trial_data
from autoselect.precision.comparison import flat64, same_or_both_nan
from autoselect.precision.op_rule import OpRule
from autoselect.precision.values import ValueOracle
from autoselect.precision.verdict import UNWRITTEN, Verdict

# Few, so that each loops over several tiles.
_PROGRAMS = 3
# Neither size is a multiple of any tile's. The probes themselves fill whole tiles.
_RAGGED_ROWS, _RAGGED_COLUMNS = 37, 4099


def run(program: Program, operands: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """None if part of the output was left unwritten. Raises OutOfBoundsError."""
    layout = layout_of(operands, program.reduces)
    kernel = Kernel(a3.compile_program(program).hivm)
    out = layout.empty(getattr(torch, program.formula.dtype), operands[0].device)
    arguments = [out, *operands, *triton_source.size_arguments(layout)]
    is_filled = trial_data.fills([out], lambda: kernel.launch((_PROGRAMS, 1, 1), *arguments))
    return out if is_filled else None


def oracle_for(op: Definition, dtype: str, tolerance: str | Tolerance) -> ValueOracle:
    """A row op's rows are a little shorter than the tile that `a3` compiles for."""
    operands = op.example((2, a3.ROW_LENGTH), dtype, torch.device("cpu"))
    [oracle] = OpRule(op, tolerance).on_probes(operands, layout_of(operands, op.reduces))
    return oracle


def _corner(tensor: torch.Tensor) -> torch.Tensor:
    """In memory of its own, so that a step past its end is seen."""
    if tensor.dim() == 1:
        return tensor[:_RAGGED_COLUMNS].clone()
    columns = min(_RAGGED_COLUMNS, max(tensor.shape[1] - 1, 1))
    return tensor[:_RAGGED_ROWS, :columns].clone(memory_format=torch.contiguous_format)


def _as_it_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def judge(program: Program, oracle: ValueOracle) -> Verdict:
    """Raises UnsupportedError if the compiled program cannot be run here."""
    ragged = _as_it_is if program.reduces else _corner  # Part of a row has other results.
    probes = oracle.operands
    try:
        whole, corner = run(program, probes), run(program, list(map(ragged, probes)))
    except OutOfBoundsError as error:
        return Verdict(None, str(error))
    if whole is None or corner is None:
        return UNWRITTEN
    if not same_or_both_nan(flat64(corner), flat64(ragged(whole))).all():
        return Verdict(None, "its results change where the size is not a multiple of the tile")
    return oracle.judge([whole])
