"""Reads the entry function of a HIVM module, as `bishengir-compile` prints it."""

import re
from dataclasses import dataclass, field

from autoselect.core.errors import UnsupportedError

VALUE = re.compile(r"%[\w-]+(?:#\d+)?")
# Flags and barriers order the chip's pipelines. Running one step at a time needs none of them.
_WITHOUT_EFFECT = re.compile(r"hivm\.hir\.(\w+_flag|pipe_barrier|set_mask_norm|dcci)\b|return$")
_STATEMENT = re.compile(r"(?:(?P<results>%[^=]+) = )?(?P<name>[\w.]+)\s*(?P<text>.*)")


@dataclass
class Operation:
    """`text` is what follows its name, up to the `types`. A loop or a branch has `blocks`."""

    name: str
    results: list[str]
    operands: list[str]
    text: str
    types: str
    blocks: list[list["Operation"]] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    #: Name and type of the kernel's own parameters, and then of the three sizes of the grid.
    parameters: dict[str, str]
    body: list[Operation]
    #: Each affine map's symbols, and its results as Python source.
    maps: dict[str, tuple[list[str], str]]


def _operation(line: str) -> Operation:
    parts = _STATEMENT.fullmatch(line)
    if parts is None:
        raise UnsupportedError(f"HIVM has a line that is not understood: {line[:80]}")
    text, _, types = parts["text"].removesuffix("{").partition(" : ")
    results = VALUE.findall(parts["results"] or "")
    if several := re.fullmatch(r"(%[\w-]+):(\d+)", parts["results"] or ""):
        results = [f"{several[1]}#{number}" for number in range(int(several[2]))]
    return Operation(parts["name"], results, VALUE.findall(text), text.strip(), types.strip())


def _body(lines: list[str]) -> list[Operation]:
    open_blocks: list[list[Operation]] = [[]]
    for line in lines:
        if line.startswith("}"):
            closed = open_blocks.pop()
            if not open_blocks:
                return closed
        elif not _WITHOUT_EFFECT.match(line):
            open_blocks[-1].append(_operation(line))
        if line.endswith("{"):  # After `} else`, this is the same operation's second block.
            owner = open_blocks[-1][-1]
            owner.blocks.append([])
            open_blocks.append(owner.blocks[-1])
    raise UnsupportedError("the HIVM ends inside its kernel")


def read_entry(hivm: str) -> Entry:
    lines = [re.sub(r" loc\((#\w+|unknown)\)", "", line).strip() for line in hivm.splitlines()]
    start = next((n for n, line in enumerate(lines) if "hacc.entry" in line), None)
    if start is None:
        raise UnsupportedError("the HIVM has no kernel")
    declared = re.findall(r"(%arg\d+): ([^%]*)", lines[start].partition(" attributes ")[0])
    # The launcher fills the others itself: a workspace, a lock and the like.
    parameters = {name: kind for name, kind in declared if "hacc.arg_type" not in kind}
    maps = {
        name: (re.findall(r"\w+", symbols), results.replace("floordiv", "//").replace("mod", "%"))
        for name, symbols, results in re.findall(r"(#map\d*) = affine_map<(.*) -> \((.*)\)>", hivm)
    }
    return Entry(parameters, _body(lines[start + 1 :]), maps)
