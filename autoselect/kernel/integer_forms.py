"""The other forms of a kernel's integer work, each with the limits that it is right under."""

import ast
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from autoselect.core.dtypes import NUMBER, dtype_name
from autoselect.core.errors import UnsupportedError
from autoselect.kernel import flags, stretch_writing, windows
from autoselect.kernel.document import Edit
from autoselect.kernel.functions import Function
from autoselect.kernel.magnitudes import Limit
from autoselect.kernel.passages import Passage, passage_at
from autoselect.kernel.rewrites import Substitution
from autoselect.kernel.stretches import find_stretches
from autoselect.kernel.term_reading import Reading, Visit
from autoselect.precision.demands import Typed, Unstated

INTEGERS, WINDOW, VARIANT = "integers", "window", "vectorised"


@dataclass(frozen=True)
class IntegerForm:
    """Two are equal if they make the same change."""

    function: Function
    label: str
    edit: Edit
    #: The promise that it needs, and that its line does not make.
    promise: str | None = None
    guesses: frozenset[Unstated] = field(default=frozenset(), compare=False)
    limits: tuple[Limit, ...] = field(default=(), compare=False)
    #: If a launch shows whether its limits hold, its text without the branch.
    unchecked: str | None = field(default=None, compare=False)

    @property
    def limits_at_launch(self) -> tuple[Limit, ...]:
        return self.limits if self.unchecked else ()

    def passage(self) -> Passage:
        return passage_at(self.function.document, self.edit.span, self.label)

    def substitution(self, is_checked_at_launch: bool = False) -> Substitution:
        text = self.unchecked if is_checked_at_launch and self.unchecked else self.edit.text
        return Substitution(VARIANT, (), None, text=text)


def read(kernel: Function, types: Mapping[str, Typed]) -> Reading | None:
    try:
        return Reading(kernel, types)
    except (UnsupportedError, RecursionError):
        return None


def forms_in(reading: Reading, visit: Visit) -> Iterator[IntegerForm]:
    for stretch in find_stretches(reading, visit):
        is_shown = stretch.limits and all(each.is_shown_by_a_launch for each in stretch.limits)
        yield IntegerForm(
            visit.function,
            INTEGERS,
            stretch_writing.written(stretch),
            stretch.promise,
            frozenset().union(*(term.guesses for term in stretch.terms)),
            tuple(stretch.limits),
            stretch_writing.written(stretch, is_checked_here=False).text if is_shown else None,
        )
    for access in filter(windows.would_serve, visit.accesses):
        if edit := windows.written(access, visit):
            yield IntegerForm(visit.function, WINDOW, edit, guesses=access.address.guesses)


def find_integer_forms(reading: Reading) -> dict[IntegerForm, bool]:
    """Each with whether it suits every call of its function."""
    found = [(visit.function, list(forms_in(reading, visit))) for visit in reading.visits]
    return {
        form: all(form in others for function, others in found if function is form.function)
        for _, forms in found
        for form in forms
    }


def _typed(value: object, annotation: str) -> Typed | None:
    if isinstance(value, torch.Tensor):
        return Typed(dtype_name(value.dtype))
    if type(value) is not int or not -(2**63) <= value < 2**63:
        return None
    if "constexpr" in annotation:
        return Typed(NUMBER, is_scalar=True)
    if stated := re.search(r"([a-z]+)(\d+)$", annotation):  # It overrides the value's own type.
        return Typed(f"int{stated[2]}", is_scalar=True) if stated[1] in ("i", "int") else None
    return Typed("int32" if -(2**31) <= value < 2**31 else "int64", is_scalar=True)


def _is_off(form: IntegerForm, kernel: Function, constants: flags.Case) -> bool:
    line = form.passage().syntax.lineno
    for branch in (node for node in ast.walk(kernel.definition) if isinstance(node, ast.If)):
        truth = flags.truth_of(branch.test, constants)
        off = [] if truth is None else branch.orelse if truth else branch.body
        if form.function is kernel and off and off[0].lineno <= line <= (off[-1].end_lineno or 0):
            return True
    return False


def for_launch(jit: Any, kernel: Function, given: Mapping[str, Any]) -> list[IntegerForm]:
    """Those that may be raced on launches like this one."""
    parameters = inspect.signature(jit.fn).parameters
    values = {name: given.get(name, each.default) for name, each in parameters.items()}
    constants = {name: values[name] for name in flags.constexprs_of(kernel.definition)}
    types = {name: _typed(values[name], str(each.annotation)) for name, each in parameters.items()}
    reading = read(kernel, {name: typed for name, typed in types.items() if typed})
    return [
        form
        for form, suits_every_call in (find_integer_forms(reading) if reading else {}).items()
        if suits_every_call and form.label == INTEGERS and not form.promise
        if not _is_off(form, kernel, constants)
    ]
