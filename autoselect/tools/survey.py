"""Every variant of some ops, as a target sees it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from autoselect.backends import pool
from autoselect.backends.instructions import A3
from autoselect.backends.npu import runs_in_half_on_ascend
from autoselect.backends.targets import a3, ascend950
from autoselect.catalogue.definition import Definition
from autoselect.core import settings
from autoselect.core.errors import CompileError, UnsupportedError
from autoselect.formula import text, tree
from autoselect.formula.program import Input, Program
from autoselect.precision.values import ValueOracle
from autoselect.region import invented
from autoselect.selection.recipe import Pick
from autoselect.selection.store.records import to_json
from autoselect.tools import as_compiled

Row = dict[str, Any]

_FOUND_ON_A3 = (
    *("reason", "instructions", "largest_block", "same_program_as"),
    *("precise", "error", "example"),
)


def programs(op: Definition, dtype: str) -> Iterator[tuple[Pick, Program]]:
    """The candidates that the NPU backend would race, the written ones first and in order."""
    usual, names = op.usual, list(op.variants)
    inputs, dtypes = tuple(Input(dtype, access) for access in usual.accesses), [dtype] * usual.arity
    picks = usual.picks(dtypes, runs_in_half_on_ascend)
    written, tolerance = invented.written_formulas(usual), settings.current().tolerance
    picks.sort(key=lambda pick: names.index(pick.variant))
    for pick in (*picks, *invented.for_op(usual, written, dtype, tolerance, A3)):
        formula = tree.convert(usual.formula(pick, tree.arguments(dtypes)), dtype)
        yield pick, Program(formula, inputs)


def _named(op: Definition, dtype: str, pick: Pick) -> Row:
    named: Row = {"op": op.name, "dtype": dtype, "variant": pick.name}
    if not pick.form:
        return named | {"origin": "written", "formula": None}
    formula = op.usual.formula(pick, tree.arguments(["float32"] * op.usual.arity))
    return named | {"origin": pick.form.origin, "formula": text.one_line(formula, "xyzuvw")}


def on_ascend950(op: Definition, dtype: str) -> list[Row]:
    return [
        _named(op, dtype, pick) | dataclasses.asdict(ascend950.estimate(program))
        for pick, program in programs(op, dtype)
    ]


def _verdict(program: Program, oracle: ValueOracle) -> Row:
    try:
        verdict = as_compiled.judge(program, oracle)
    except UnsupportedError as error:
        return {"reason": f"not run, since {error}"}
    return to_json(verdict) | {"precise": verdict.passed}  # type: ignore[no-any-return]


def on_a3(op: Definition, dtype: str) -> list[Row]:
    gains = op.published_gains(dtype)
    oracle = as_compiled.oracle_for(op.usual, dtype, settings.current().tolerance)
    rows: list[Row] = []
    first_with: dict[str, Row] = {}
    for pick, program in programs(op, dtype):
        row = _named(op, dtype, pick) | {"compiles": True} | dict.fromkeys(_FOUND_ON_A3)
        try:
            compiled = a3.compile_program(program)
            if first := first_with.get(compiled.digest):
                row |= first | _named(op, dtype, pick) | {"same_program_as": first["variant"]}
            else:
                row |= {"largest_block": a3.largest_block(program)}
                row |= _verdict(program, oracle) | {"instructions": compiled.instructions}
                first_with[compiled.digest] = row
        except CompileError as error:
            row |= {"compiles": False, "reason": str(error)}
        rows.append(row | {"published_gain": gains.get(pick.variant)})
    return rows


def survey(
    examine: Callable[[Definition, str], list[Row]],
    ops: Sequence[Definition],
    dtypes: Sequence[str],
) -> Iterator[list[Row]]:
    """Threads suffice, because most of the time goes in the compiler's own processes."""
    pairs = [(op, dtype) for op in ops if op.variants or op.domain for dtype in dtypes]
    with ThreadPoolExecutor(pool.size()) as threads:
        yield from threads.map(lambda pair: examine(*pair), pairs)
