"""A kernel's last pass, which stores each result or adds it up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autoselect.backends.cpu.reductions import ACCUMULATIONS, Accumulation
from autoselect.backends.cpu.step import STEP, UNROLL, element, terms_of
from autoselect.formula import primitives, tree
from autoselect.formula.program import SUMS, Extent
from autoselect.formula.tree import Node

# How many elements before its stores an output is fetched.
_AHEAD = 256


class Output(NamedTuple):
    position: int
    dtype: str
    extent: Extent
    result: Node
    #: The names of a step's vectors.
    values: list[str]


@dataclass
class Pass:
    """Lines for around a row, around each stretch of at `most` elements, and for each step."""

    most: str
    start: list[str] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    step: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    end: list[str] = field(default_factory=list)


def _fits_bfloat16(root: Node) -> bool:
    """Whether every value of a tree is a bfloat16 already, as relu's are, and needs no rounding."""
    fitting: set[Node] = set()
    for node in tree.walk(root):
        if node.op in primitives.PASSING_ON or (node.op, node.dtype) == ("cast", "float32"):
            fits = fitting.issuperset(arg for arg in node.args if arg.dtype != "bool")
        else:
            fits = node.op == "const" and node.value == 0
        if fits or (node.dtype == "bfloat16" and node.op not in primitives.REDUCTIONS):
            fitting.add(node)
    return root in fitting


def _packed(output: Output, is_paired: bool) -> dict[int, str]:
    """By the first of the vectors that each holds."""
    values, is_exact = output.values, output.dtype == "bfloat16" and _fits_bfloat16(output.result)
    pack = "pack_exact" if is_exact else "pack"
    if is_paired:
        return {k: f"{pack}_pair({values[k]}, {values[k + 1]})" for k in range(0, UNROLL, 2)}
    return {copy: f"{pack}_{output.dtype}({value})" for copy, value in enumerate(values)}


def _packing(outputs: Sequence[Output], is_paired: bool) -> tuple[list[str], list[str]]:
    """The lines that pack a step's results, and the arguments of each store."""
    packing, stores = [], []
    for output in outputs:
        for copy, packed in _packed(output, is_paired).items():
            name = f"packed{output.position}_{copy}"
            packing.append(f"__auto_type {name} = {packed};")
            stores.append(f"(to{output.position} + i + {copy} * LANES, {name});")
    return packing, stores


def _store(last: Pass, outputs: Sequence[Output], is_paired: bool) -> None:
    targets = [f"to{output.position}" for output in outputs]
    aligned = " && ".join(f"may_stream(p, {target})" for target in targets)
    last.before.append(f"int streams = !tail && {aligned}, fetches = p->prefetch && !streams;")
    packing, stores = _packing(outputs, is_paired)
    streamed, stored = (" ".join(how + each for each in stores) for how in ("STREAM", "STORE"))
    fetches = " ".join(f"FETCH({to} + i + {_AHEAD}, {STEP} * sizeof *{to}, 1);" for to in targets)
    last.step += [*packing, f"if (streams) {{ {streamed} }} else {{ {stored} }}"]
    last.step.append(f"if (fetches) {{ {fetches} }}")


def _accumulation(output: Output, is_paired: bool) -> Accumulation:
    """Its `value` is the statement that ends the row."""
    k, sums = output.position, f"at->sums + {output.position} * p->sums_length"
    if output.extent == "column sums":
        places = (f"{sums} + done + i + {copy} * LANES" for copy in range(UNROLL))
        pairs = zip(places, output.values, strict=True)
        return Accumulation([], [f"ADD_TO_COLUMNS({at}, {value});" for at, value in pairs], [], "")
    lines, terms = terms_of(f"sum{k}", output.values, 0.0, is_paired)
    total, is_by_row = ACCUMULATIONS["sum"](f"sum{k}", terms), output.extent == "row sums"
    target = f"((float *)slots[{k}].pointer)[at->row + row] =" if is_by_row else f"*({sums}) +="
    return total._replace(step=[*lines, *total.step], value=f"{target} {total.value}[0];")


def _add_up(last: Pass, outputs: Sequence[Output], is_paired: bool) -> None:
    """The same code stores the terms instead if it is given no sums, so the gate sees them."""
    sums = [_accumulation(output, is_paired) for output in outputs]
    packing, stores = _packing(outputs, is_paired)
    last.start += [line for each in sums for line in each.start]
    last.step += ["if (__builtin_expect(!!at->sums, 1)) {"]
    last.step += [line for each in sums for line in each.step]
    last.step += ["} else {", *packing, *(f"STORE{store}" for store in stores), "}"]
    last.after += [line for each in sums for line in each.close]
    last.end += [f"if (at->sums) {each.value}" for each in sums if each.value]


def last_pass(outputs: Sequence[Output], is_paired: bool) -> Pass:
    summed = [output for output in outputs if output.extent in SUMS]
    last = Pass("SUMMED_AT_ONCE" if summed else "left")
    for k, dtype, extent, _, _ in outputs:
        start = f"tail ? spare{k} : out{k} + done"
        last.before.append(f"{element(dtype)} spare{k}[{STEP}], *to{k} = {start};")
        copy_back = f"__builtin_memcpy(out{k} + done, spare{k}, left * sizeof *out{k})"
        last.after.append(f"if (tail{' && !at->sums' if extent in SUMS else ''}) {copy_back};")
    if stored := [output for output in outputs if output.extent not in SUMS]:
        _store(last, stored, is_paired)
    if summed:
        _add_up(last, summed, is_paired)
    return last


def of_row_values(dtype: str, lanes: str) -> list[str]:
    """In the place of a last pass. Each of `lanes` is a row's result."""
    target = f"({element(dtype)} *)slots[0].pointer + at->row"
    return [
        f"__auto_type packed = pack_{dtype}({lanes});",
        f"__builtin_memcpy({target}, &packed, at->rows * sizeof({element(dtype)}));",
    ]
