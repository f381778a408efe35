"""The types and constants that a kernel is compiled with. What nobody states is guessed."""

import re
from dataclasses import dataclass, field

from autoselect.backends.targets import sm90
from autoselect.core.dtypes import short_name
from autoselect.formula.scope import TritonName
from autoselect.tools.advice.launches import Launch
from autoselect.tools.advice.stated import Stated, Type
from autoselect.tools.advice.usage import Usage

_OF_INTEGERS = re.compile(
    r"(^|_)(ids?|idx|index|indices|lens?|cu|offsets?|pos|positions?|counts?|table|slot|mapping"
    r"|num|loc|sizes|argmax|ptrs|seqlens|is|has)(_|$)"
)
_OF_FLOATS = re.compile(r"eps|scale|scaling|alpha|beta|thresh|temperature|softcap|prob|(^|_)lr$")
_OF_FLAGS = re.compile(r"^(has|use|is|no|enable|store|save|output|return)_")
_OF_COUNTS = re.compile(r"(^|_)(num|n|nums|heads)(_|$)|^(h|hg|hv)$")
_COUNT = 4


@dataclass(frozen=True)
class Guess:
    size: int
    dtype: str
    #: For the flags, and the other constants that a branch tests.
    branch: Stated = field(default_factory=dict)


@dataclass
class Arguments:
    types: dict[str, Type] = field(default_factory=dict)
    constants: dict[str, object] = field(default_factory=dict)
    guessed: set[str] = field(default_factory=set)
    multibuffer: bool = True
    #: For a GPU: the launch's options, and the integers that are known not to be multiples of 16.
    options: dict[str, object] = field(default_factory=dict)
    unaligned: set[str] = field(default_factory=set)
    #: Every launch that compiles to this, each with `--arg` and the configuration in `stated`.
    launches: list[Launch] = field(default_factory=list, compare=False)

    def shown(self, names: set[str]) -> dict[str, str]:
        values = {**self.types, **self.constants}
        return {n: str(getattr(v, "leaf", v)) for n, v in values.items() if n in names}


def _constant(name: str, usage: Usage, guess: Guess) -> object:
    words = name.lower()
    if name in guess.branch:
        return guess.branch[name]
    if name in usage.dtypes:
        return TritonName(f"triton.language.{guess.dtype}")
    if name in usage.precisions:
        return "ieee"
    if name in usage.unit_strides:
        return 1
    if name not in usage.sizes:
        if name in usage.flags or _OF_FLAGS.search(words):
            return True
        if name not in usage.integers and _OF_FLOATS.search(words):
            return 1e-5 if "eps" in words else 0.5
    if name in usage.unrolled:
        return _COUNT
    if _OF_COUNTS.search(words) and not re.search("block|^n$|cols|elem", words):
        return _COUNT
    return guess.size // 2 if "half" in words else guess.size


def _type(name: str, usage: Usage, guess: Guess) -> Type:
    """Integers are taken as int32, on which the A3 goes scalar least often."""
    words = name.lower()
    if name not in usage.pointers:
        is_float = name not in usage.integers and _OF_FLOATS.search(words)
        return Type("fp32" if is_float else "i32")
    if re.search(r"mask(_ptr)?$", words):
        return Type("*i1")
    is_integer = name in usage.integer_pointers or _OF_INTEGERS.search(words)
    integers = "*i64" if usage.makes_pointers else "*i32"
    return Type(integers if is_integer else f"*{short_name(guess.dtype)}")


def complete(usage: Usage, stated: Stated, guess: Guess) -> Arguments:
    arguments = Arguments(multibuffer=bool(stated.get("multibuffer", True)))
    arguments.options = {name: stated[name] for name in sm90.OPTIONS if name in stated}
    arguments.unaligned = {n for n, value in stated.items() if type(value) is int and value % 16}
    for name in usage.parameters:
        value = stated.get(name)
        if name in usage.constexprs:
            is_dtype = isinstance(value, Type)
            given = TritonName(f"triton.language.{value.dtype}") if is_dtype else value  # type: ignore[attr-defined]
            arguments.constants[name] = given if name in stated else _constant(name, usage, guess)
        elif name in stated and not isinstance(value, Type | int | float):
            arguments.constants[name] = value
        elif name not in stated and name in usage.unit_strides:
            arguments.constants[name] = 1
        elif isinstance(value, Type):
            is_pointer = name in usage.pointers and not value.is_pointer
            arguments.types[name] = Type(f"*{value}") if is_pointer else value
        elif isinstance(value, int | float) and name not in usage.pointers:
            integer = "i1" if isinstance(value, bool) else "i32" if abs(value) < 2**31 else "i64"
            arguments.types[name] = Type("fp32" if isinstance(value, float) else integer)
        else:
            arguments.types[name] = _type(name, usage, guess)
            arguments.guessed.add(name)
        if name not in stated:
            arguments.guessed.add(name)
    return arguments
