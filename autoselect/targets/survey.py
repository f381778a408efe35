"""Every variant of some ops, as a target sees it."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from autoselect import settings
from autoselect.backends.npu import runs_in_half_on_ascend
from autoselect.catalogue import published
from autoselect.catalogue.subject import IN_HALF, variant_formula
from autoselect.dtypes import HALVES
from autoselect.errors import CompileError, UnsupportedError
from autoselect.formula import tree
from autoselect.formula.program import Input, Program
from autoselect.op.callable import Op
from autoselect.selection.gate import Standard
from autoselect.store.records import to_json
from autoselect.targets import a3, as_compiled, ascend950

Row = dict[str, Any]

_FOUND_ON_A3 = (
    *("reason", "instructions", "largest_block", "same_program_as"),
    *("precise", "error", "example"),
)


def _inputs(op: Op, dtype: str) -> tuple[Input, ...]:
    return tuple(Input(dtype, access) for access in op._definition.usual.accesses)


def programs(op: Op, dtype: str) -> Iterator[tuple[str, Program]]:
    """The candidates that the NPU backend would enter, by name."""
    definition, inputs = op._definition.usual, _inputs(op, dtype)
    arguments = [tree.argument(position, dtype) for position in range(len(inputs))]
    has_half_forms = dtype in HALVES and not definition.reduces
    for variant in definition.variants:
        for name in (variant, variant + IN_HALF) if has_half_forms else (variant,):
            program = Program(
                tree.convert(variant_formula(definition, name, arguments), dtype), inputs
            )
            if runs_in_half_on_ascend(program):
                yield name, program


def _named(op: Op, dtype: str, variant: str) -> Row:
    return {"op": op.name, "dtype": dtype, "variant": variant}


def on_ascend950(op: Op, dtype: str) -> list[Row]:
    return [
        _named(op, dtype, name) | dataclasses.asdict(ascend950.estimate(program))
        for name, program in programs(op, dtype)
    ]


def _verdict(program: Program, probed: Sequence[torch.Tensor], standard: Standard) -> Row:
    try:
        verdict = as_compiled.judge(program, probed, standard)
    except UnsupportedError as error:
        return {"reason": f"not run, since {error}"}
    return to_json(verdict) | {"precise": verdict.passed}  # type: ignore[no-any-return]


def on_a3(op: Op, dtype: str) -> list[Row]:
    gains = published.gains(op.name, dtype) if op._definition.built_in else {}
    probed, standard = as_compiled.gate_of(
        op._definition.usual, dtype, settings.current().tolerance
    )
    rows: list[Row] = []
    first_with: dict[str, Row] = {}
    for name, program in programs(op, dtype):
        row = _named(op, dtype, name) | {"compiles": True} | dict.fromkeys(_FOUND_ON_A3)
        try:
            compiled = a3.compile_program(program)
            if first := first_with.get(compiled.digest):
                row |= first | {"variant": name, "same_program_as": first["variant"]}
            else:
                row |= {"largest_block": a3.largest_block(program)}
                row |= _verdict(program, probed, standard) | {"instructions": compiled.instructions}
                first_with[compiled.digest] = row
        except CompileError as error:
            row |= {"compiles": False, "reason": str(error)}
        rows.append(row | {"published_gain": gains.get(name.removesuffix(IN_HALF))})
    return rows


def survey(
    examine: Callable[[Op, str], list[Row]], ops: Sequence[Op], dtypes: Sequence[str]
) -> Iterator[list[Row]]:
    """Threads suffice, because most of the time goes in the compiler's own processes."""
    pairs = [(op, dtype) for op in ops if op._definition.variants for dtype in dtypes]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(lambda pair: examine(*pair), pairs)
