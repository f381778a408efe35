"""The `unsafe` findings on int32 quotients, which the A3 computes in float32."""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from autoselect.kernel.magnitudes import DIVIDES_EXACTLY
from autoselect.kernel.term_reading import Visit
from autoselect.kernel.terms import Term
from autoselect.tools.advice.changes import Changes
from autoselect.tools.advice.findings import Finding
from autoselect.tools.advice.launches import Launch
from autoselect.tools.advice.trials import Trial

_PROGRAMS_TRIED = 64
_SKETCH = """first = ...  # The scalar part of the dividend, whose own quotient is exact.
quotient = first // divisor + (first % divisor + lanes) // divisor"""


def _quotient(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _same(x: Any) -> Any:
    return x


_STEPS: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"div": _quotient, "mod": np.fmod, "cdiv": lambda a, b: _quotient(a + b - 1, b)},
    **{"shr": np.right_shift, "shl": np.left_shift, "and": np.bitwise_and, "or": np.bitwise_or},
    **{"minimum": np.minimum, "maximum": np.maximum, "lanes": np.arange},
    **{"cast": _same, "argument": _same, "named": _same},
}


def _stated(term: Term, launch: Launch) -> object:
    if term.op == "parameter":
        return launch.stated.get(str(term.value))
    return term.value if term.op == "constant" else [*launch.grid, 1, 1][int(str(term.value))]


def _values(launch: Launch, programs_back: int) -> Callable[[Term], Any]:
    """What each integer holds in the last pass of one of the last programs. Else LookupError."""

    @functools.cache
    def value(term: Term) -> Any:
        if not term.is_integer:
            raise LookupError
        if term.op in ("constant", "parameter", "program_id", "num_programs"):
            found = _stated(term, launch)
            if type(found) is not int:
                raise LookupError
            return max(found - 1 - programs_back, 0) if term.op == "program_id" else found
        args = list(map(value, term.args))
        if term.op == "counter":
            return range(*map(int, args))[-1]
        if term.op == "shaped" and isinstance(term.value, str):
            return args[0][
                tuple(None if x == "None" else slice(None) for x in term.value.split(", "))
            ]
        return _STEPS[term.op](*args)

    return value


def _fault(quotient: Term, launch: Launch) -> str | None:
    try:
        largest = int(np.abs(_values(launch, 0)(quotient.args[0])).max())
    except (LookupError, ValueError, OverflowError):
        return None
    if not DIVIDES_EXACTLY < largest < 2**31:
        return None
    fault = (
        f"the A3 divides int32 in float32, which is exact below 2^24, and this reaches {largest:,}"
    )
    for back in range(_PROGRAMS_TRIED):
        try:
            a, b = np.broadcast_arrays(*map(_values(launch, back), quotient.args))
        except (LookupError, ValueError, OverflowError):
            break
        got, right = np.trunc(a.astype(np.float32) / b.astype(np.float32)), _quotient(a, b)
        for at in zip(*np.nonzero((got != right) & (b != 0)), strict=True):
            return f"{fault}: {a[at]} // {b[at]} gives {got[at]:.0f}, expected {right[at]}"
    return fault


def _is_divided_in_floats(visit: Visit, syntax: ast.expr, trial: Trial) -> bool:
    """One that the compiler takes an element at a time is exact."""
    lines, file = range(syntax.lineno, (syntax.end_lineno or 0) + 1), visit.function.document.path
    listed = (each for each in trial.work.listed if each.file == file and each.line in lines)
    return any(each.name.startswith("vdiv") for each in listed)


def findings(changes: Changes, trials: Sequence[Trial]) -> Iterator[Finding]:
    for visit in changes.visits:
        for syntax, term in visit.of.items():
            if not isinstance(syntax, ast.BinOp) or (term.op, term.dtype) != ("div", "int32"):
                continue
            if syntax in visit.guarded:  # The test may well be what keeps it small.
                continue
            reaching = (trial for trial in trials if _is_divided_in_floats(visit, syntax, trial))
            launches = [launch for trial in reaching for launch in trial.arguments.launches]
            with np.errstate(all="ignore"):
                faults = (_fault(term, launch) for launch in launches if term.is_tile)
                fault = next(filter(None, faults), None)
            if fault:
                document = visit.function.document
                yield Finding(
                    "unsafe",
                    document.path,
                    syntax.lineno,
                    fault,
                    is_minor=document.is_kept(syntax),
                    sketch=_SKETCH,
                    fails_check=True,
                )
