"""What a user's reference reads besides its arguments. A kernel has those values compiled in.

However a value is reached, it can only matter by changing the torch calls that the reference makes.
So those are compared.
"""

import dis
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from autoselect.catalogue.parameters import Constants, is_number, key_for
from autoselect.catalogue.recording import calls_of

#: On fewer elements, recording the calls costs more than a kernel can save.
LEAST_ELEMENTS = 2**15
_FIXED_PACKAGES = ("torch", "math", "autoselect")


def _is_fixed(value: object) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _FIXED_PACKAGES


def _outside_names(code: CodeType) -> Iterator[str]:
    loads = ("LOAD_GLOBAL", "IMPORT_NAME")
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in loads)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _outside_names(constant)


def may_read_elsewhere(reference: Any) -> bool:
    """False for torch's own functions, and for one that names nothing but such packages."""
    if not isinstance(reference, FunctionType):
        return not inspect.isbuiltin(reference) and not inspect.ismethoddescriptor(reference)
    if str(reference.__module__).partition(".")[0] == "torch":
        return False
    defaults = [*(reference.__defaults__ or ()), *(reference.__kwdefaults__ or {}).values()]
    names = set(_outside_names(reference.__code__)) - {"abs", "float", "max", "min", "range"}
    try:
        cells = [cell.cell_contents for cell in reference.__closure__ or ()]
    except ValueError:  # The enclosing function has not assigned one yet.
        return True
    outside = [*map(reference.__globals__.get, names), *cells]
    return not (all(map(_is_fixed, outside)) and all(map(is_number, defaults)))


class OutsideValues:
    def __init__(self, reference: Callable[..., Any]) -> None:
        self._reference = reference
        self._at_first_use: dict[object, object] = {}

    def have_changed(self, constants: Constants) -> bool:
        """Since this was first asked with these constants."""
        calls = calls_of(self._reference, constants, torch.float32)
        return self._at_first_use.setdefault(key_for(constants), calls) != calls
