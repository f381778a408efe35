"""The types and constants that a kernel is compiled with. What nobody states is guessed."""

import re
from collections.abc import Mapping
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
_OF_INT64 = re.compile(r"(pos|positions?|position_ids|slot_mappings?)(_ptr)?")
_OF_ADDRESSES = re.compile("ptrs|addr")
_COUNT = 4


@dataclass(frozen=True)
class Guess:
    size: int
    dtype: str
    #: For the flags, and the other constants that a branch tests.
    branch: Stated = field(default_factory=dict)
    #: For tensors of integers that are not known to hold addresses or positions.
    integers: str = "*i32"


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


def _constant(name: str, usage: Usage, guess: Guess, number: Type | None) -> object:
    words = name.lower()
    if name in guess.branch:
        return guess.branch[name]
    if usage.defaults.get(name) is not None:
        return usage.defaults[name]
    if name in usage.dtypes:
        return TritonName(f"triton.language.{guess.dtype}")
    if name in usage.precisions:
        return "ieee"
    if name in usage.unit_strides:
        return 1
    if name not in usage.sizes:
        if name in usage.flags or _OF_FLAGS.search(words) or number == Type("i1"):
            return True
        is_like_a_float = name not in usage.integers and _OF_FLOATS.search(words)
        if number == Type("fp32") or (is_like_a_float and not number):
            return 1e-5 if "eps" in words else 0.5
    if name in usage.unrolled:
        return _COUNT
    if _OF_COUNTS.search(words) and not re.search("block|^n$|cols|elem", words):
        return _COUNT
    return guess.size // 2 if "half" in words else guess.size


def _type_of(number: float) -> Type:
    integer = "i1" if isinstance(number, bool) else "i32" if abs(number) < 2**31 else "i64"
    return Type("fp32" if isinstance(number, float) else integer)


def _type(name: str, usage: Usage, guess: Guess) -> Type:
    """Most integers are taken as int32, on which the A3 goes scalar least often."""
    words = name.lower()
    if commented := usage.commented.get(name):
        return Type(f"*{commented}") if name in usage.pointers else commented
    if name not in usage.pointers and isinstance(default := usage.defaults.get(name), int | float):
        return _type_of(default)
    if name not in usage.pointers:
        is_float = name not in usage.integers and _OF_FLOATS.search(words)
        return Type("fp32" if is_float else "i32")
    if re.search(r"mask(_ptr)?$", words):
        return Type("*i1")
    is_integer = name in usage.integer_pointers or _OF_INTEGERS.search(words)
    # If no name says which tensor holds the addresses, any may.
    tables = [each for each in usage.parameters if _OF_ADDRESSES.search(each.lower())]
    holds_addresses = usage.makes_pointers and (name in tables or not tables)
    integers = "*i64" if holds_addresses or _OF_INT64.fullmatch(words) else guess.integers
    return Type(integers if is_integer else f"*{short_name(guess.dtype)}")


def complete(
    usage: Usage, stated: Stated, guess: Guess, unvalued: Mapping[str, Type | None] | None = None
) -> Arguments:
    """`unvalued` is as in a Launch."""
    arguments = Arguments(multibuffer=bool(stated.get("multibuffer", True)))
    arguments.options = {name: stated[name] for name in sm90.OPTIONS if name in stated}
    for name in usage.parameters:
        value, number = stated.get(name), (unvalued or {}).get(name)
        is_specialised = name not in usage.unspecialised and name not in usage.pointers
        is_guessed = name not in stated
        if name in usage.constexprs:
            if isinstance(value, Type):
                value = TritonName(f"triton.language.{value.dtype}")
            constant = _constant(name, usage, guess, number) if is_guessed else value
            arguments.constants[name] = constant
        elif name in stated and not isinstance(value, Type | int | float):
            arguments.constants[name] = value
        elif is_specialised and (name in usage.unit_strides if is_guessed else _is_one(value)):
            arguments.constants[name] = 1
        elif isinstance(value, Type):
            is_pointer = name in usage.pointers and not value.is_pointer
            arguments.types[name] = Type(f"*{value}") if is_pointer else value
        elif name not in usage.pointers and (
            number := _type_of(value) if isinstance(value, int | float) else number
        ):
            # A plain `int` is read as i32, but leaves the width to the value.
            declared = usage.annotated.get(name)
            is_declared = isinstance(declared, Type) and declared != Type("i32")
            arguments.types[name] = declared if is_declared else number  # type: ignore[assignment]
            is_guessed = False
        else:
            arguments.types[name], is_guessed = _type(name, usage, guess), True
        if is_guessed:
            arguments.guessed.add(name)
        if name in arguments.types and (name in usage.unspecialised or _is_unaligned(value)):
            arguments.unaligned.add(name)
    return arguments


def _is_one(value: object) -> bool:
    return type(value) is int and value == 1


def _is_unaligned(value: object) -> bool:
    return type(value) is int and value % 16 != 0
