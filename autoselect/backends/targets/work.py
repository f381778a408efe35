"""Counts what a compiled kernel does, and finds its scalar loops. A count is never a time."""

import math
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field

# One vector instruction takes this much at a time.
_REPEAT_BYTES = 256
#: For a loop of the kernel's own whose length is known only at run time.
UNKNOWN_PASSES = 8
_MOVES_OR_CUBE = re.compile(r"load_gm|store_ubuf|nd2nz|fixpipe|mma")
_TYPE = re.compile(r"memref<((?:\d+x)*)[a-z]+(\d+)\w*[,>]")
_LOOP = re.compile(r"scf\.for %\w+ = (%[\w-]+) to (%[\w-]+) step (%[\w-]+)")
_OPERATIONS = {
    **dict.fromkeys(("remsi", "remui"), "remainder"),
    **dict.fromkeys(("divsi", "divui"), "division"),
    **dict.fromkeys(("addi", "addf"), "addition"),
    **dict.fromkeys(("maxsi", "minsi"), "maximum or minimum"),
    **{"cmpi": "comparison", "subi": "subtraction", "muli": "multiplication"},
    **dict.fromkeys(("shli", "shrsi", "shrui"), "shift"),
}
LOAD, STORE, SPREAD = "load", "store", "vector instruction"


@dataclass(frozen=True)
class SourceFile:
    path: str
    #: The lines whose work is not counted.
    left_out: Container[int]


@dataclass(frozen=True)
class ScalarLoop:
    """A loop of the compiler's own, which takes a tensor's elements one at a time."""

    file: str | None
    line: int
    elements: int
    #: Its elements, in all passes of the kernel's own loops.
    steps: int
    #: LOAD, STORE, SPREAD for values that lie apart in the buffer, or such as "int64 comparison".
    operation: str


@dataclass(frozen=True)
class Instruction:
    """A call in the compiled program, or a load or store of one element."""

    file: str | None
    line: int
    name: str
    elements: int
    bytes: int
    #: How many of the kernel's own loops are around it, and their passes in all.
    depth: int
    passes: int

    @property
    def moves(self) -> str | None:
        """LOAD or STORE, for one between global memory and the buffer."""
        return next((way for way in (LOAD, STORE) if self.name.startswith(way)), None)


@dataclass(frozen=True)
class Work:
    loops: list[ScalarLoop]
    #: On the A3, vector instructions, each once for every 256 bytes, and a division twice. On a
    #: GPU, one thread's instructions. Those in a loop count once for each pass.
    vector: int
    #: Only on a GPU: the instructions in the main loop, if there is one, and in the whole program.
    main_loop: int | None = None
    instructions: int | None = None
    #: Only on the A3.
    listed: list[Instruction] = field(default_factory=list)

    @property
    def scalar_steps(self) -> int:
        return sum(loop.steps for loop in self.loops)


@dataclass
class _Block:
    passes: int | None = 1
    is_over_elements: bool = False
    is_a_branch: bool = False
    is_kernels_loop: bool = False
    lines: list[str] = field(default_factory=list)
    #: The most elements that any call in it takes.
    widest: int = 0


def _constant(value: str) -> int | None:
    found = re.fullmatch(r"%c(-?\d+)(?:_\w+)?", value)
    return int(found[1]) if found else None


def _opened(line: str) -> _Block:
    loop = _LOOP.search(line)
    if not loop:
        is_loop = "scf.while" in line or line == "} do {"
        return _Block(UNKNOWN_PASSES, is_kernels_loop=True) if is_loop else _Block(is_a_branch=True)
    start, stop, step = map(_constant, loop.groups())
    passes = None if start is None or stop is None or not step else len(range(start, stop, step))
    # The kernel's own loops count in int32 or int64, and the compiler's in indices.
    if re.search(r": i\d+ \{$", line):
        return _Block(UNKNOWN_PASSES if passes is None else passes, is_kernels_loop=True)
    return _Block(passes, is_over_elements=True)


def _operation(loop: _Block) -> str | None:
    """None for a loop whose steps are vectors, such as one over rows."""
    text = "\n".join(loop.lines)
    if loop.widest > 1 or not re.search(r"memref\.store|call @", text):
        return None
    if re.search(r"call @store_|memref\.store .*<gm>", text):
        return STORE
    if re.search(r"call @load_|memref\.load .*<gm>", text):
        return LOAD
    if "call @" in text:
        return SPREAD
    steps = re.findall(r"arith\.(\w+) .* : ([a-z]+)(\d+) ", text)
    names = {"i": "int", "f": "float"}
    known = [
        f"{names.get(k, k)}{bits} {_OPERATIONS[n]}" for n, k, bits in steps if n in _OPERATIONS
    ]
    return known[-1] if known else "step"


class _Reader:
    def __init__(self, hivm: str, files: Mapping[str, SourceFile]) -> None:
        self._locations = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", hivm, re.MULTILINE))
        self._files = files
        #: Elements and bits of each buffer.
        self._sizes: dict[str, tuple[int, int]] = {}
        self._blocks: list[_Block] = []
        self.loops: list[ScalarLoop] = []
        self.vector = 0
        self.listed: list[Instruction] = []

    def _places(self, text: str) -> Iterator[tuple[SourceFile, int]]:
        """In the user's files. A call site lists the callee first."""
        for file, line, alias in re.findall(r'"([^"]*)":(\d+):\d+|(#loc\d*)', text):
            if alias:
                yield from self._places(self._locations.get(alias, ""))
            elif file in self._files:
                yield self._files[file], int(line)

    def _place(self, lines: list[str]) -> tuple[str | None, int] | None:
        """Of the first that has one. None if that is not to be counted."""
        for line in lines:
            if places := list(self._places(line.rpartition(" loc(")[2])):
                is_left_out = any(number in file.left_out for file, number in places)
                return None if is_left_out else (places[0][0].path, places[0][1])
        return None, 0

    def _list(self, place: tuple[str | None, int], name: str, elements: int, bits: int) -> None:
        depth = sum(block.is_kernels_loop for block in self._blocks)
        elements *= self._passes(over_elements=True)
        size, passes = elements * bits // 8, self._passes(over_elements=False)
        self.listed.append(Instruction(*place, name, elements, size, depth, passes))

    def _note_size(self, line: str) -> None:
        name, _, rest = line.partition(" = ")
        if shapes := _TYPE.findall(rest):
            sizes, bits = shapes[-1]
            self._sizes[name] = math.prod(map(int, filter(None, sizes.split("x")))), int(bits)
        elif (source := re.search(r"%\w+", rest)) and source[0] in self._sizes:
            self._sizes[name] = self._sizes[source[0]]

    def _passes(self, over_elements: bool) -> int:
        """An inner loop of unknown length comes from cutting one in two, and adds none."""
        return math.prod(b.passes or 1 for b in self._blocks if b.is_over_elements == over_elements)

    def _count_call(self, name: str, operands: str, line: str) -> None:
        sizes = [self._sizes[x] for x in re.findall(r"%\w+", operands) if x in self._sizes]
        # The last is often scratch space.
        widest = max((elements for elements, _ in sizes[:2]), default=0)
        for block in self._blocks:
            block.widest = max(block.widest, widest)
        if (place := self._place([line])) is None:
            return
        self._list(place, name, widest, sizes[0][1] if sizes else 0)
        if _MOVES_OR_CUBE.match(name):
            return
        bits = max((elements * width for elements, width in sizes), default=1)
        weight = 2 if name.startswith("vdiv") else 1
        # A tensor that the compiler cuts into tiles counts as the whole does.
        repeats = math.ceil(bits * self._passes(over_elements=True) / 8 / _REPEAT_BYTES)
        self.vector += weight * repeats * self._passes(over_elements=False)

    def _close(self, line: str) -> None:
        block = self._blocks[-1]
        if block.is_over_elements and (operation := _operation(block)):
            around = [b for b in self._blocks if b.is_over_elements]
            stored = re.findall(r"memref\.store %[\w-]+, (%\w+)", "\n".join(block.lines))
            passes = [b.passes for b in around]
            # A masked loop's length is known only at run time. Its buffer's size bounds it.
            whole = self._sizes.get(stored[-1], (1, 0))[0] if None in passes and stored else 0
            elements = max(whole, math.prod(filter(None, passes)))
            outer = self._passes(over_elements=False)
            if place := self._place([line, *block.lines]):
                self.loops.append(ScalarLoop(*place, elements, elements * outer, operation))
        self._blocks.pop()
        if self._blocks and block.is_a_branch:
            self._blocks[-1].lines += block.lines

    def read(self, line: str) -> None:
        if line.startswith("}"):
            self._close(line)
        if line.endswith("{"):
            self._blocks.append(_opened(line))
        elif self._blocks and not line.startswith("}"):
            self._blocks[-1].lines.append(line)
            if line.startswith("%"):
                self._note_size(line)
            if call := re.search(r"call @(\w+)\((.*?)\)", line):
                self._count_call(call[1], call[2], line)
            moved = re.search(r"memref\.(load|store) .* memref<\w*?x?[a-z]+(\d+),.*<gm>", line)
            if moved and (place := self._place([line])):
                self._list(place, moved[1], 1, int(moved[2]))


def count(hivm: str, files: Mapping[str, SourceFile]) -> Work:
    """`files` are the user's, by the names that the program's locations have for them."""
    reader = _Reader(hivm, files)
    for line in hivm.splitlines():
        reader.read(line.strip())
    return Work(reader.loops, reader.vector, listed=reader.listed)
