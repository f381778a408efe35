"""Prints a program as a C function. No text of the user's reaches it, only operations."""

import functools
from collections.abc import Sequence

from autoselect.backends.cpu import stores
from autoselect.backends.cpu.expressions import expression, of_several, vector_type
from autoselect.backends.cpu.reductions import ACCUMULATIONS
from autoselect.backends.cpu.step import STEP, UNROLL, columns_of, element, terms_of
from autoselect.backends.cpu.stores import Output, Pass
from autoselect.formula import passes, primitives, tree
from autoselect.formula.program import SUMS, VARIES_ALONG_ROW, Input, Program
from autoselect.formula.tree import Node

# A value that a later pass needs again is kept if it takes this many operations to compute.
_WORTH_KEEPING = 10
_SLOW = (*primitives.FUNCTIONS, *primitives.DIVISIONS, "library", "pow", "fmod")
#: Exports driver.h's `launch`. It is built and kept as a kernel is.
DRIVER = 'extern __typeof__(launch) NAME __attribute__((alias("launch")));\n'


def _without_idle_casts(program: Program) -> list[Node]:
    """So that variants which differ only in name print alike, and race once."""
    root = tree.transform(
        program.formula, lambda n: n.args[0] if n.op == "cast" and n.args[0].dtype == n.dtype else n
    )
    # A store rounds, and a sum does not.
    return [
        n.args[0] if n.op == "cast" and n.args[0].dtype == "float32" and extent not in SUMS else n
        for n, extent in zip(tree.results(root), program.output_extents, strict=True)
    ]


def _without_idle_conversion(program: Program) -> Program:
    """Both 16-bit types keep their sign in the same bit, and bfloat16 is the cheaper to widen."""

    def absolute(dtype: str) -> Program:
        widened = tree.cast(tree.argument(0, dtype), "float32")
        return Program(tree.cast(tree.apply("abs", widened), dtype), (Input(dtype),))

    return absolute("bfloat16") if program == absolute("float16") else program


def _is_worth_keeping(node: Node, varying: set[Node]) -> bool:
    steps = passes.needed_for([node], varying)
    is_slow = any(step.op in _SLOW for step in steps)
    return vector_type(node) == "vf" and (is_slow or len(steps) >= _WORTH_KEEPING)


def _to_keep(roots_by_pass: Sequence[Sequence[Node]], varying: set[Node]) -> list[Node]:
    """The values that one pass writes down for a later one, such as a softmax's exponentials."""
    kept: list[Node] = []
    computed: set[Node] = set()
    for roots in roots_by_pass:
        at_hand = {node for node in computed if _is_worth_keeping(node, varying)}
        needed = passes.needed_for(roots, varying, at_hand)
        kept += [node for node in needed if node in at_hand and node not in kept]
        computed.update(needed)
    return kept


class _Printer:
    """Values that hold for a whole row are computed between the passes, with a row in each lane."""

    def __init__(self, program: Program) -> None:
        self.inputs, self.dtypes = program.inputs, program.output_dtypes
        self.extents, self.results = program.output_extents, _without_idle_casts(program)
        self.root = tree.together(self.results)
        self.lines: list[str] = []
        self.numbers = {node: number for number, node in enumerate(tree.walk(self.root))}
        self.varying = passes.varying(self.root, self.inputs)
        self.reductions = passes.reductions_by_pass(self.root)
        terms = [[node.args[0] for node in group] for group in self.reductions]
        self.kept = _to_keep([*terms, self.results], self.varying)
        self.written_down: set[Node] = set()
        self.by_row = passes.by_row(self.root, self.inputs) if self.reductions else set()
        streams = {i.dtype for i in self.inputs if i.access in VARIES_ALONG_ROW}
        self.paired = {*streams, *self.dtypes} - {"bool"} == {"bfloat16"}

    def _slot(self, position: int) -> str:
        return f"slots[{len(self.dtypes) + position}]"

    def _start_of(self, position: int, row: str) -> str:
        kind = element(self.inputs[position].dtype)
        start = f"at->starts[{position}] + {row} * level_of(p, 0)[{1 + position}]"
        return f"(const {kind} *){self._slot(position)}.pointer + {start}"

    def _pointers(self) -> list[str]:
        lines = []
        for k, kind in enumerate(map(element, self.dtypes)):
            start = f"({kind} *)slots[{k}].pointer + (at->row + row) * p->columns"
            lines.append(f"{kind} *out{k} = {start};")
        for k, (dtype, access) in enumerate(self.inputs):
            if access in VARIES_ALONG_ROW:
                lines.append(f"const {element(dtype)} *in{k} = {self._start_of(k, 'row')};")
        for k in range(len(self.kept)):
            start = f"at->kept + (row * {len(self.kept)} + {k}) * kept_row_length(p)"
            lines.append(f"float *kept{k} = {start};")
        return lines

    def _spreading(self, roots: Sequence[Node], nodes: Sequence[Node]) -> list[str]:
        """Within a pass, each of a row's own values fills a vector."""
        computed = (node for node in nodes if node not in self.written_down)
        read = dict.fromkeys([*roots, *(arg for node in computed for arg in node.args)])
        lines = []
        for node in filter(self.by_row.__contains__, read):
            spread = "splat" if vector_type(node) == "vf" else "splat_int"
            value = f"{spread}({self._in_lanes(node)}[row])"
            lines.append(f"{vector_type(node)} {self._name(node, 0)} = {value};")
        return lines

    def body(self) -> list[str]:
        if self.root.op == "lookup":
            table = f"{self._slot(len(self.inputs))}.pointer"
            call = f"look_up(p, out0 + begin, in0 + begin, {table}, count);"
            return ["long row = 0;", *self._pointers(), call]
        self._define_for_the_rows(passes_ended=0)
        for number, group in enumerate(self.reductions, 1):
            self._reduce(group)
            self._define_for_the_rows(passes_ended=number)
        if self.extents == ("row values",):
            return [*self.lines, *stores.of_row_values(self.dtypes[0], self._in_lanes(self.root))]
        forms = enumerate(zip(self.dtypes, self.extents, self.results, strict=True))
        outputs = [Output(k, *form, self._names(form[-1])) for k, form in forms]
        self._over_the_rows(self.results, stores.last_pass(outputs, self.paired))
        return self.lines

    def _names(self, node: Node) -> list[str]:
        return [self._name(node, copy) for copy in range(UNROLL)]

    def _name(self, node: Node, copy: int) -> str:
        return f"v{self.numbers[node]}" + (f"_{copy}" if node in self.varying else "")

    def _in_lanes(self, node: Node) -> str:
        return f"rows{self.numbers[node]}" if node in self.by_row else self._name(node, 0)

    def _define_for_the_rows(self, passes_ended: int) -> None:
        for node, count in passes.passes_before(self.root).items():
            is_step = node.op not in (*primitives.REDUCTIONS, "results")
            if count != passes_ended or not is_step or node in self.varying:
                continue
            name = self._in_lanes(node)
            if node.op != "input":
                value = expression(node, list(map(self._in_lanes, node.args)))
            else:
                value = self._load_one(node.value, "0")
            self.lines.append(f"{vector_type(node)} {name} = {value};")
            if node.op == "input" and node in self.by_row:
                each = f"{name}[row] = {self._load_one(node.value, 'row')}[0];"
                self.lines.append(f"for (long row = 1; row < at->rows; row++) {each}")

    def _load_one(self, position: int, row: str) -> str:
        dtype, access = self.inputs[position]
        if access == "number":
            return f"splat((float){self._slot(position)}.number)"
        return f"splat_{dtype}({self._start_of(position, row)})"

    def _kept_at(self, node: Node, copy: int) -> str:
        return f"kept{self.kept.index(node)} + done + i + {copy} * LANES"

    def _define(self, node: Node) -> None:
        """For each of a step's vectors."""
        copies, names = range(UNROLL), self._names(node)
        if node.args and node not in self.written_down:
            args = [[self._name(arg, copy) for arg in node.args] for copy in copies]
            self.lines += of_several(node, names, args)
        else:
            self.lines += [
                f"{vector_type(node)} {names[k]} = {self._given(node, k)};" for k in copies
            ]
        if node in self.kept and node not in self.written_down:
            self.lines += [f"*(loose_vf *)({self._kept_at(node, k)}) = {names[k]};" for k in copies]

    def _given(self, node: Node, copy: int) -> str:
        if node in self.written_down:
            return f"load_float32({self._kept_at(node, copy)})"
        if node.op == "column":
            return f"to_float({columns_of(copy, self.paired)} + (int)(done + i))"
        return self._load(node.value, copy)

    def _load(self, position: int, copy: int) -> str:
        dtype = self.inputs[position].dtype
        if self.paired:
            half = "odd" if copy % 2 else "even"
            return f"load_{half}_{dtype}(at{position} + i + {copy & ~1} * LANES)"
        return f"load_{dtype}(at{position} + i + {copy} * LANES)"

    def _over_the_rows(self, roots: Sequence[Node], own: Pass) -> None:
        """One pass, in stretches. The partial step at the end of a row is a stretch of its own."""
        nodes = passes.needed_for(roots, self.varying, self.written_down)
        self.lines += [
            f"for (long row = 0; row < {'at->rows' if self.reductions else 1}; row++) {{",
            *(*self._pointers(), *self._spreading(roots, nodes), *own.start),
            "for (long done = begin, left = count, n; left > 0; done += n, left -= n) {",
            f"int tail = left < {STEP};",
            f"n = tail ? {STEP} : left > {own.most} ? {own.most} : left & -{STEP};",
        ]
        for k in (node.value for node in nodes if node.op == "input"):
            kind = element(self.inputs[k].dtype)
            pad = f"padded(pad{k}, sizeof pad{k}, in{k} + done, left * sizeof *in{k})"
            self.lines.append(f"{kind} pad{k}[{STEP}];")
            self.lines.append(f"const {kind} *at{k} = tail ? {pad} : in{k} + done;")
        self.lines += [*own.before, f"for (long i = 0; i < n; i += {STEP}) {{"]
        for node in nodes:
            self._define(node)
        self.lines += [*own.step, "}", *own.after, "}", *own.end, "}"]
        self.written_down.update(node for node in nodes if node in self.kept)

    def _fetching_ahead(self) -> list[str]:
        """A row's first pass would wait for its operands, and its last for its outputs.

        So the pass before the last, which reads only from the cache, asks for both.
        """
        forms = enumerate(zip(self.dtypes, self.extents, strict=True))
        wanted = [(f"out{k}", dtype, 1) for k, (dtype, extent) in forms if extent == "elements"]
        wanted += [
            (f"in{k} + at->rows * level_of(p, 0)[{1 + k}]", dtype, 0)
            for k, (dtype, access) in enumerate(self.inputs)
            if access == "full"
        ]
        return [
            f"FETCH({start} + done + i, {STEP} * sizeof({element(dtype)}), {to_write});"
            for start, dtype, to_write in wanted
        ]

    def _reduce(self, group: Sequence[Node]) -> None:
        self.lines += [f"vf {self._in_lanes(node)} = splat(1.0f);" for node in group]
        own = Pass("SUMMED_AT_ONCE")
        for node in group:
            name, identity = self._name(node, 0), primitives.PRIMITIVES[node.op].identity or 0.0
            naming, terms = terms_of(name, self._names(node.args[0]), identity, self.paired)
            start, step, close, value = ACCUMULATIONS[node.op](name, terms)
            own.start += start
            own.step += [*naming, *step]
            own.after += close
            own.end.append(f"{self._in_lanes(node)}[row] = ({value})[0];")
        own.step += self._fetching_ahead() if group is self.reductions[-1] else []
        self._over_the_rows([node.args[0] for node in group], own)


@functools.lru_cache(maxsize=256)
def kernel_template(program: Program) -> str:
    """A `span` (see driver.h) and its entry point, which `exported` gives a name."""
    printer = _Printer(_without_idle_conversion(program))
    kept, reduces = len(printer.kept), int(bool(printer.reductions))
    lines = [
        "static void NAME_span(",
        "const plan *p, const slot *slots, const place *at, long begin, long count) {",
        *printer.body(),
        "}",
        "int NAME(const plan *p, const slot *slots) {",
        f"return p->launch(p, slots, NAME_span, {kept}, {reduces});",
        "}",
    ]
    return "\n".join(lines) + "\n"


def exported(name: str, template: str) -> str:
    return template.replace("NAME", name)
