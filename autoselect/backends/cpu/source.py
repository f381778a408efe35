"""Prints a program as a C function. No text of the user's reaches it, only operations."""

import functools

from autoselect.backends.cpu.expressions import expression, vector_type
from autoselect.dtypes import HALVES
from autoselect.formula import primitives, tree
from autoselect.formula.program import VARIES_ALONG_ROW, Input, Program
from autoselect.formula.tree import Node

# Vectors in flight per loop step, a power of two. Fewer leave the processor waiting on its own
# results, and more spill registers.
UNROLL = 4
_STEP = f"({UNROLL} * LANES)"


def _element(dtype: str) -> str:
    return "half" if dtype in HALVES else "float"


def _without_idle_casts(program: Program) -> Node:
    """So that formulations which differ only in name print alike, and race once."""
    root = tree.transform(
        program.formula, lambda n: n.args[0] if n.op == "cast" and n.args[0].dtype == n.dtype else n
    )
    # The store rounds.
    return root.args[0] if root.op == "cast" and root.args[0].dtype == "float32" else root


def _without_idle_conversion(program: Program) -> Program:
    """Both 16-bit types keep their sign in the same bit, and bfloat16 is the cheaper to widen."""

    def absolute(dtype: str) -> Program:
        widened = tree.cast(tree.argument(0, dtype), "float32")
        return Program(tree.cast(tree.apply("abs", widened), dtype), (Input(dtype),))

    return absolute("bfloat16") if program == absolute("float16") else program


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


class _Printer:
    """Values that hold for a whole row are computed once; each sum takes a pass of its own."""

    def __init__(self, program: Program) -> None:
        self.inputs = program.inputs
        self.dtype = program.formula.dtype
        self.root = _without_idle_casts(program)
        self.lines: list[str] = []
        self.numbers = {node: number for number, node in enumerate(tree.walk(self.root))}
        self.varying: set[Node] = set()
        for node in self.numbers:
            loaded = node.op == "input" and self.inputs[node.value].access in VARIES_ALONG_ROW
            if loaded or (
                node.op not in primitives.REDUCTIONS and self.varying.intersection(node.args)
            ):
                self.varying.add(node)
        streams = {i.dtype for i in self.inputs if i.access in VARIES_ALONG_ROW}
        self.paired = streams | {self.dtype} == {"bfloat16"}

    def body(self) -> list[str]:
        element = _element(self.dtype)
        self.lines.append(f"{element} *out = ({element} *)slots[0].pointer + row * p->columns;")
        for position, (dtype, access) in enumerate(self.inputs):
            if access != "number":
                start = f"(const {_element(dtype)} *)slots[{position + 1}].pointer"
                start += f" + row * p->row_strides[{position}]"
                self.lines.append(f"const {_element(dtype)} *in{position} = {start};")
        if self.root.op == "lookup":
            table = f"slots[{len(self.inputs) + 1}].pointer"
            return [*self.lines, f"look_up(p, out + begin, in0 + begin, {table}, count);"]
        for node in self.numbers:
            if node.op in primitives.REDUCTIONS:
                self._reduce(node)
            elif node not in self.varying:
                self._define(node, 0)
        self._store()
        return self.lines

    def _name(self, node: Node, copy: int) -> str:
        return f"v{self.numbers[node]}" + (f"_{copy}" if node in self.varying else "")

    def _define(self, node: Node, copy: int) -> None:
        if node.op == "input":
            value = self._load(node.value, copy)
        else:
            value = expression(node, [self._name(arg, copy) for arg in node.args])
        self.lines.append(f"{vector_type(node)} {self._name(node, copy)} = {value};")

    def _load(self, position: int, copy: int) -> str:
        dtype, access = self.inputs[position]
        if access == "number":
            return f"splat((float)slots[{position + 1}].number)"
        if access not in VARIES_ALONG_ROW:
            return f"splat_{dtype}(in{position})"
        if self.paired:
            return f"load_{'odd' if copy % 2 else 'even'}(at{position} + i + {copy & ~1} * LANES)"
        return f"load_{dtype}(at{position} + i + {copy} * LANES)"

    def _needed(self, root: Node) -> list[Node]:
        needed = {root}
        for node in reversed(self.numbers):
            if node in needed and node in self.varying:
                needed.update(node.args)
        return [node for node in self.numbers if node in needed and node in self.varying]

    def _loop(self, root: Node, before: list[str], inside: list[str], after: list[str]) -> None:
        nodes = self._needed(root)
        self.lines += [
            "for (long done = begin, left = count, n; left > 0; done += n, left -= n) {",
            f"int tail = left < {_STEP};",
            f"n = tail ? {_STEP} : left & -{_STEP};",
        ]
        for k in (node.value for node in nodes if node.op == "input"):
            element = _element(self.inputs[k].dtype)
            pad = f"padded(pad{k}, sizeof pad{k}, in{k} + done, left * sizeof *in{k})"
            self.lines.append(f"{element} pad{k}[{_STEP}];")
            self.lines.append(f"const {element} *at{k} = tail ? {pad} : in{k} + done;")
        self.lines += [*before, f"for (long i = 0; i < n; i += {_STEP}) {{"]
        for node in nodes:
            for copy in range(UNROLL):
                self._define(node, copy)
        self.lines += [*inside, "}", *after, "}"]

    def _reduce(self, node: Node) -> None:
        name, copies = self._name(node, 0), range(UNROLL)
        masks, additions = [], []
        for copy in copies:
            column = f"lane_numbers() + {copy} * LANES"
            if self.paired:
                column = f"lane_numbers() * 2 + {copy & ~1} * LANES + {copy % 2}"
            masks.append(f"vi real{copy} = {column} < (int)(tail ? left : {_STEP});")
            term = self._name(node.args[0], copy)
            additions.append(f"{name}_{copy} += (vf)((vi){term} & real{copy});")
        self.lines += [f"vf {name}_{copy} = {{0}};" for copy in copies]
        self._loop(node.args[0], masks, additions, [])
        total = f"sum_of_lanes({' + '.join(f'{name}_{copy}' for copy in copies)})"
        self.lines.append(f"vf {name} = {total}{' / (float)count' * (node.op == 'mean')};")

    def _store(self) -> None:
        values = [self._name(self.root, copy) for copy in range(UNROLL)]
        exact = "exact_" * (self.dtype == "bfloat16" and _fits_bfloat16(self.root))
        if self.paired:
            packs = {
                copy: f"pack_{exact}pair({values[copy]}, {values[copy + 1]})"
                for copy in range(0, UNROLL, 2)
            }
        else:
            packs = {copy: f"pack_{exact}{self.dtype}({v})" for copy, v in enumerate(values)}

        def each(store: str) -> str:
            return " ".join(f"{store}(to + i + {copy} * LANES, packed{copy});" for copy in packs)

        stores = [f"__auto_type packed{copy} = {pack};" for copy, pack in packs.items()]
        stores.append(f"if (streams) {{ {each('STREAM')} }} else {{ {each('STORE')} }}")
        before = [
            f"{_element(self.dtype)} spare[{_STEP}], *to = tail ? spare : out + done;",
            "int streams = !tail && may_stream(p, to);",
        ]
        after = ["if (tail) __builtin_memcpy(out + done, spare, left * sizeof *out);"]
        self._loop(self.root, before, stores, after)


@functools.lru_cache(maxsize=256)
def span_body(program: Program) -> str:
    """The body of a `span` (see driver.h)."""
    return "\n".join(_Printer(_without_idle_conversion(program)).body())


def exported(name: str, body: str) -> str:
    return (
        f"static void {name}_span(const plan *p, const slot *slots, long row, long begin,"
        f" long count) {{\n{body}\n}}\n"
        f"void {name}(const plan *p, const slot *slots) {{ launch(p, slots, {name}_span); }}\n"
    )
