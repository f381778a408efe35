"""Every variant of some ops, as a target sees it."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from autoselect.backends.npu import runs_in_half_on_ascend
from autoselect.dtypes import HALVES
from autoselect.errors import CompileError
from autoselect.formula import tree
from autoselect.formula.program import Input, Program
from autoselect.op import published
from autoselect.op.built_in import RowOp
from autoselect.op.callable import Op
from autoselect.op.subject import IN_HALF, variant_formula
from autoselect.targets import a3, ascend950

Row = dict[str, Any]


def programs(op: Op, dtype: str) -> Iterator[tuple[str, Program]]:
    """The candidates that the NPU backend would enter, by name."""
    definition = op._definition
    inputs = (Input(dtype),) * (definition.arity or 0)
    if isinstance(op, RowOp):
        inputs = (Input(dtype), Input(dtype, "row"))
    arguments = [tree.argument(position, dtype) for position in range(len(inputs))]
    for variant in definition.variants:
        for name in (variant, variant + IN_HALF) if dtype in HALVES else (variant,):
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


def on_a3(op: Op, dtype: str) -> list[Row]:
    gains = published.gains(op.name, dtype) if op._definition.built_in else {}
    rows: list[Row] = []
    first_with: dict[str, Row] = {}
    for name, program in programs(op, dtype):
        row = _named(op, dtype, name) | {"compiles": True, "reason": None}
        row |= {"instructions": None, "largest_block": None, "same_program_as": None}
        try:
            compiled = a3.compile_program(program)
            first = first_with.setdefault(compiled.digest, row)
            row["instructions"] = compiled.instructions
            row["same_program_as"] = None if first is row else first["variant"]
            row["largest_block"] = (
                a3.largest_block(program) if first is row else first["largest_block"]
            )
        except CompileError as error:
            row |= {"compiles": False, "reason": str(error)}
        rows.append(row | {"published_gain": gains.get(name.removesuffix(IN_HALF))})
    return rows


def survey(
    examine: Callable[[Op, str], list[Row]], ops: Sequence[Op], dtypes: Sequence[str]
) -> Iterator[list[Row]]:
    """Threads suffice, because the time goes in the compiler's own processes."""
    pairs = [(op, dtype) for op in ops if op._definition.variants for dtype in dtypes]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(lambda pair: examine(*pair), pairs)
