"""Prints a program as a C function. No text of the user's reaches it, only operations."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from autoselect.backends.cpu.expressions import expression, of_several, vector_type
from autoselect.backends.cpu.reductions import ACCUMULATIONS, Accumulation
from autoselect.core.dtypes import HALVES
from autoselect.formula import passes, primitives, tree
from autoselect.formula.program import SUMS, VARIES_ALONG_ROW, Input, Program
from autoselect.formula.tree import Node

# Vectors in flight per loop step, a power of two. Fewer leave the processor waiting on its own
# results, and more spill registers.
UNROLL = 4
_STEP = f"({UNROLL} * LANES)"
# A value that a later pass needs again is kept if it takes this many operations to compute.
_WORTH_KEEPING = 10
_SLOW = (*primitives.FUNCTIONS, *primitives.DIVISIONS, "library", "pow", "fmod")
# How many elements before its stores an output is fetched.
_AHEAD = 256
_IDENTITIES = {0.0: "(vf){0}", -math.inf: "splat(-INF)"}
#: Exports driver.h's `launch`. It is built and kept as a kernel is.
DRIVER = 'extern __typeof__(launch) NAME __attribute__((alias("launch")));\n'


def _element(dtype: str) -> str:
    return "half" if dtype in HALVES else {"bool": "byte", "int64": "long"}.get(dtype, "float")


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
        element = _element(self.inputs[position].dtype)
        start = f"at->starts[{position}] + {row} * level_of(p, 0)[{1 + position}]"
        return f"(const {element} *){self._slot(position)}.pointer + {start}"

    def _pointers(self) -> list[str]:
        lines = []
        for k, element in enumerate(map(_element, self.dtypes)):
            start = f"({element} *)slots[{k}].pointer + (at->row + row) * p->columns"
            lines.append(f"{element} *out{k} = {start};")
        for k, (dtype, access) in enumerate(self.inputs):
            if access in VARIES_ALONG_ROW:
                lines.append(f"const {_element(dtype)} *in{k} = {self._start_of(k, 'row')};")
        for k in range(len(self.kept)):
            start = f"at->kept + (row * {len(self.kept)} + {k}) * kept_row_length(p)"
            lines.append(f"float *kept{k} = {start};")
        return lines

    @contextmanager
    def _each_row(self, roots: Sequence[Node]) -> Iterator[None]:
        """A pass, in which each of a row's own values fills a vector."""
        self.lines.append(
            f"for (long row = 0; row < {'at->rows' if self.reductions else 1}; row++) {{"
        )
        self.lines += self._pointers()
        nodes = passes.needed_for(roots, self.varying, self.written_down)
        read = [
            *roots,
            *(arg for node in nodes if node not in self.written_down for arg in node.args),
        ]
        for node in dict.fromkeys(node for node in read if node in self.by_row):
            spread = "splat" if vector_type(node) == "vf" else "splat_int"
            value = f"{spread}({self._in_lanes(node)}[row])"
            self.lines.append(f"{vector_type(node)} {self._name(node, 0)} = {value};")
        yield
        self.lines.append("}")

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
            self._store_row_values()
        else:
            with self._each_row(self.results):
                self._store()
        return self.lines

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
        copies = range(UNROLL)
        names = [self._name(node, copy) for copy in copies]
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
            return f"to_float({self._column(copy)} + (int)(done + i))"
        return self._load(node.value, copy)

    def _load(self, position: int, copy: int) -> str:
        dtype = self.inputs[position].dtype
        if self.paired:
            half = "odd" if copy % 2 else "even"
            return f"load_{half}_{dtype}(at{position} + i + {copy & ~1} * LANES)"
        return f"load_{dtype}(at{position} + i + {copy} * LANES)"

    def _loop(
        self, roots: Sequence[Node], most: str, before: list[str], step: list[str], after: list[str]
    ) -> None:
        """Over stretches of at `most` elements. The partial step at the end is one of its own."""
        nodes = passes.needed_for(roots, self.varying, self.written_down)
        self.lines += [
            "for (long done = begin, left = count, n; left > 0; done += n, left -= n) {",
            f"int tail = left < {_STEP};",
            f"n = tail ? {_STEP} : left > {most} ? {most} : left & -{_STEP};",
        ]
        for k in (node.value for node in nodes if node.op == "input"):
            element = _element(self.inputs[k].dtype)
            pad = f"padded(pad{k}, sizeof pad{k}, in{k} + done, left * sizeof *in{k})"
            self.lines.append(f"{element} pad{k}[{_STEP}];")
            self.lines.append(f"const {element} *at{k} = tail ? {pad} : in{k} + done;")
        self.lines += [*before, f"for (long i = 0; i < n; i += {_STEP}) {{"]
        for node in nodes:
            self._define(node)
        self.lines += [*step, "}", *after, "}"]
        self.written_down.update(node for node in nodes if node in self.kept)

    def _fetching_ahead(self) -> list[str]:
        """A row's first pass would wait for its operands, and its last for its outputs.

        So the pass before the last, which reads only from the cache, asks for both.
        """
        wanted = [(f"out{k}", self.dtypes[k], 1) for k in self._with_extent("elements")]
        wanted += [
            (f"in{k} + at->rows * level_of(p, 0)[{1 + k}]", dtype, 0)
            for k, (dtype, access) in enumerate(self.inputs)
            if access == "full"
        ]
        return [
            f"FETCH({start} + done + i, {_STEP} * sizeof({_element(dtype)}), {to_write});"
            for start, dtype, to_write in wanted
        ]

    def _with_extent(self, *extents: str) -> list[int]:
        return [k for k, extent in enumerate(self.extents) if extent in extents]

    def _column(self, copy: int) -> str:
        if self.paired:
            return f"lane_numbers() * 2 + {copy & ~1} * LANES + {copy % 2}"
        return f"lane_numbers() + {copy} * LANES"

    def _terms(self, name: str, node: Node, identity: float) -> tuple[list[str], list[str]]:
        """The lines that give a step's terms, with none beyond the row's end; and their names."""
        terms = [f"{name}_term{copy}" for copy in range(UNROLL)]
        lines = [f"vf {term} = {self._name(node, copy)};" for copy, term in enumerate(terms)]
        masking = (
            f"{term} = choose({self._column(copy)} < (int)left, {term}, {_IDENTITIES[identity]});"
            for copy, term in enumerate(terms)
        )
        return [*lines, "if (__builtin_expect(tail, 0)) {", *masking, "}"], terms

    def _reduce(self, group: Sequence[Node]) -> None:
        accumulations, step = [], []
        for node in group:
            name, identity = self._name(node, 0), primitives.PRIMITIVES[node.op].identity or 0.0
            lines, terms = self._terms(name, node.args[0], identity)
            step += lines
            accumulations.append(ACCUMULATIONS[node.op](name, terms))
        step += [line for each in accumulations for line in each.step]
        step += self._fetching_ahead() if group is self.reductions[-1] else []
        close = [line for each in accumulations for line in each.close]
        self.lines += [f"vf {self._in_lanes(node)} = splat(1.0f);" for node in group]
        with self._each_row(roots := [node.args[0] for node in group]):
            self.lines += [line for each in accumulations for line in each.start]
            self._loop(roots, "SUMMED_AT_ONCE", [], step, close)
            for node, each in zip(group, accumulations, strict=True):
                self.lines.append(f"{self._in_lanes(node)}[row] = ({each.value})[0];")

    def _packed(self, result: Node, dtype: str) -> dict[int, str]:
        """By the first of the copies that each holds."""
        values = [self._name(result, copy) for copy in range(UNROLL)]
        pack = "pack_exact" if dtype == "bfloat16" and _fits_bfloat16(result) else "pack"
        if self.paired:
            pairs = range(0, UNROLL, 2)
            return {copy: f"{pack}_pair({values[copy]}, {values[copy + 1]})" for copy in pairs}
        return {copy: f"{pack}_{dtype}({value})" for copy, value in enumerate(values)}

    def _store_row_values(self) -> None:
        element = _element(self.dtypes[0])
        target, size = f"({element} *)slots[0].pointer + at->row", f"at->rows * sizeof({element})"
        self.lines += [
            f"__auto_type packed = pack_{self.dtypes[0]}({self._in_lanes(self.results[0])});",
            f"__builtin_memcpy({target}, &packed, {size});",
        ]

    def _adding(self, k: int) -> Accumulation:
        """For an output that is a sum. Its `value` is the statement that ends the span."""
        sums = f"at->sums + {k} * p->sums_length"
        if self.extents[k] == "column sums":
            step = [
                f"ADD_TO_COLUMNS({sums} + done + i + {copy} * LANES, {name});"
                for copy in range(UNROLL)
                for name in [self._name(self.results[k], copy)]
            ]
            return Accumulation([], step, [], "")
        lines, terms = self._terms(f"sum{k}", self.results[k], 0.0)
        total = ACCUMULATIONS["sum"](f"sum{k}", terms)
        is_by_row = self.extents[k] == "row sums"
        target = f"((float *)slots[{k}].pointer)[at->row + row] =" if is_by_row else f"*({sums}) +="
        return total._replace(step=[*lines, *total.step], value=f"{target} {total.value}[0];")

    def _packing(self, outputs: Sequence[int]) -> tuple[list[str], list[str]]:
        """The lines that pack a step's results, and the arguments of each store."""
        packing, stores = [], []
        for k in outputs:
            for copy, packed in self._packed(self.results[k], self.dtypes[k]).items():
                packing.append(f"__auto_type packed{k}_{copy} = {packed};")
                stores.append(f"(to{k} + i + {copy} * LANES, packed{k}_{copy});")
        return packing, stores

    def _storing(self, outputs: Sequence[int]) -> list[str]:
        packing, stores = self._packing(outputs)
        streamed, stored = (" ".join(how + s for s in stores) for how in ("STREAM", "STORE"))
        fetches = (f"FETCH(to{k} + i + {_AHEAD}, {_STEP} * sizeof *to{k}, 1);" for k in outputs)
        return [
            *packing,
            f"if (streams) {{ {streamed} }} else {{ {stored} }}",
            f"if (fetches) {{ {' '.join(fetches)} }}",
        ]

    def _store(self) -> None:
        stored, summed = self._with_extent("elements"), self._with_extent(*SUMS)
        before, step, after = [], [], []
        for k, dtype in enumerate(self.dtypes):
            start = f"tail ? spare{k} : out{k} + done"
            before.append(f"{_element(dtype)} spare{k}[{_STEP}], *to{k} = {start};")
            copy_back = f"__builtin_memcpy(out{k} + done, spare{k}, left * sizeof *out{k})"
            after.append(f"if (tail{' && !at->sums' if k in summed else ''}) {copy_back};")
        if stored:
            aligned = " && ".join(f"may_stream(p, to{k})" for k in stored)
            before.append(f"int streams = !tail && {aligned}, fetches = p->prefetch && !streams;")
            step += self._storing(stored)
        sums = list(map(self._adding, summed))
        if sums:
            self.lines += [line for each in sums for line in each.start]
            adding = (line for each in sums for line in each.step)
            step += ["if (__builtin_expect(!!at->sums, 1)) {", *adding, "} else {"]
            packing, stores = self._packing(summed)
            step += [*packing, *(f"STORE{store}" for store in stores), "}"]
            after += [line for each in sums for line in each.close]
        self._loop(self.results, "SUMMED_AT_ONCE" if sums else "left", before, step, after)
        self.lines += [f"if (at->sums) {each.value}" for each in sums if each.value]


@functools.lru_cache(maxsize=256)
def kernel_template(program: Program) -> str:
    """A `span` (see driver.h) and its entry point, which `exported` gives a name."""
    printer = _Printer(_without_idle_conversion(program))
    lines = [
        "static void NAME_span(",
        "const plan *p, const slot *slots, const place *at, long begin, long count) {",
        *printer.body(),
        "}",
        "int NAME(const plan *p, const slot *slots) {",
        f"return p->launch(p, slots, NAME_span, {len(printer.kept)}, {int(bool(printer.reductions))});",
        "}",
    ]
    return "\n".join(lines) + "\n"


def exported(name: str, template: str) -> str:
    return template.replace("NAME", name)
