"""Follows each site's value through a kernel, to learn what is asked of its replacement.

Only the steps named here and in `steps` are known to be continuous. Any other is a discontinuity.
"""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autoselect.core.dtypes import HALVES, NUMBER
from autoselect.core.errors import UnsupportedError
from autoselect.formula.scope import TritonName, resolve
from autoselect.kernel import flags, peaks, steps
from autoselect.kernel.abstract import AbstractRun, Call, flattened
from autoselect.kernel.chains import Chain
from autoselect.kernel.document import Document, Span
from autoselect.kernel.functions import Function, assigned, parameters_of
from autoselect.kernel.sites import Site, Spot
from autoselect.kernel.traces import (
    Trace,
    Value,
    advanced,
    as_exponent,
    combined,
    compounded,
    folded,
    for_next_pass,
    of_number,
    of_type,
    one_of,
    rounded_to_half,
    rounds,
    summed,
    through_a_function,
    unrelated,
    without_signs,
)
from autoselect.precision.demands import (
    ABSENT,
    UNKNOWN_TYPE,
    Demand,
    Typed,
    Types,
    are_halves,
    coarse_type,
    guesses_in,
    promoted,
)


def _finest(types: Types) -> str:
    return (
        min((typed.dtype for typed in types), key=HALVES.index) if are_halves(types) else "float32"
    )


class _Flow(AbstractRun):
    def __init__(
        self, kernel: Function, sites: Sequence[Spot], given: Mapping[str, Value], case: flags.Case
    ) -> None:
        super().__init__(kernel)
        self.demands = dict.fromkeys(sites, Demand())
        self._given, self._kernel, self._case = given, kernel, case
        self._sites: dict[tuple[Document, Span], list[Spot]] = {}
        for site in sites:
            self._sites.setdefault((site.document, site.span), []).append(site)
        self._latest: dict[tuple[Document, Span], Any] = {}
        #: What has been stored through each argument, and may be loaded again.
        self._memory: dict[str, frozenset[Trace]] = {}

    def _ask(self, traces: Iterable[Trace], **asked: Any) -> None:
        for trace in traces:
            self.demands[trace.site] |= Demand(**asked)

    def pin(self, value: Any, step: str) -> None:
        self._ask((t for each in flattened(value) for t in each.traces), discontinuity=step)

    def either(self, first: Value, second: Value) -> Value:
        return first | second

    def truth(self, test: ast.expr) -> bool | None:
        self.pin(self.evaluate(test), "a branch")
        return flags.truth_of(test, self._case) if self.function is self._kernel else None

    def loop(self, statement: ast.For | ast.While) -> None:
        """The first pass stands apart, since a running maximum is reached in it."""
        entry, changed, state = dict(self.variables), assigned([statement]), None
        self._run_once(statement)
        changed &= self.variables.keys()
        while True:
            self.variables |= {n: for_next_pass(self.variables[n]) for n in changed}
            if state == (self.variables, self._memory):
                break
            state = dict(self.variables), dict(self._memory)
            self._run_once(statement)
            self.variables = self.merged(state[0], self.variables)
        self.variables = self.merged(entry, self.variables)

    def _run_once(self, statement: ast.For | ast.While) -> None:
        if isinstance(statement, ast.For):
            self.assign(statement.target, unrelated(one_of(self.evaluate(statement.iter))))
        else:
            self.truth(statement.test)
        self.run(statement.body)

    def evaluate(self, expression: ast.expr) -> Any:
        value = super().evaluate(expression)
        if hasattr(expression, "lineno"):
            place = (self.function.document, self.function.document.span(expression))
            for site in self._sites.get(place, ()):
                value = self._leaving(site, one_of(value))
            self._latest[place] = value
        return value

    def _operand(self, site: Spot, operand: Span | str) -> Value:
        if not isinstance(operand, str):
            return one_of(self._latest[site.document, operand])
        names = (n.id for n in ast.walk(ast.parse(operand)) if isinstance(n, ast.Name))
        return one_of(tuple(self.variables[name] for name in names if name in self.variables))

    def _leaving(self, site: Spot, value: Value) -> Value:
        operands = [self._operand(site, operand) for operand in site.operands]
        is_chain = isinstance(site, Chain)
        divides = isinstance(site, Site | Chain) and site.is_quotient
        # Of a site, only a divisor's size is taken into account.
        may_be_subnormal = (
            k
            for k, operand in enumerate(operands)
            if not (operand.is_never_subnormal and (is_chain or (divides and k == 1)))
        )
        self.demands[site] |= Demand(
            operands=tuple(operand.types for operand in operands),
            subnormal_operands=frozenset(may_be_subnormal),
        )
        if not isinstance(site, Site | Chain):
            return value
        tiny: Any = "alone"
        if value.role in ("weights", "decay") and value.peak:
            tiny = "weight" if value.peak.is_reached else "part"
        is_choice = isinstance(site, Site) and site.is_choice
        exact: Any = "quotient" if divides else "shows"
        trace = Trace(site, tiny, exact, is_choice, "own" if is_chain else None)
        return replace(value, traces=value.traces | {trace})

    def describe(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Constant(value=constant):
                return self._constant(constant)
            case ast.Name(id=name):
                return self._constant(self.function.scope.lookup(name), name)
            case ast.Attribute(value=owner, attr=attribute):
                return self._attribute(expression, one_of(self.evaluate(owner)), attribute)
            case ast.Subscript(value=inner):
                return one_of(self.evaluate(inner))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=inner):
                value, factor = one_of(self.evaluate(inner)), -1 if type(sign) is ast.USub else 1
                negated = folded(ast.Mult, value, of_number(factor))
                return replace(combined([value]), constant=negated)
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as op, right):
                sides = [one_of(self.evaluate(side)) for side in (left, right)]
                return replace(
                    self._arithmetic(type(op), *sides), constant=folded(type(op), *sides)
                )
            case ast.Call(ast.Name(id="float"), [ast.Constant(value="inf" | "-inf" as text)]):
                return Value(constant=float(text))
            case ast.Call():
                call = self.read_call(expression)
                if helper := self.function.calls.get(expression):
                    return self.enter(helper, call.args, call.keywords)
                return self._called(call)
        inner_ones = (n for n in ast.iter_child_nodes(expression) if isinstance(n, ast.expr))
        parts = [one_of(self.evaluate(part)) for part in inner_ones]
        is_test = isinstance(expression, ast.Compare)
        self.pin(tuple(parts), "a comparison" if is_test else "a remainder or a bitwise step")
        known = folded(type(expression.op), *parts) if isinstance(expression, ast.BinOp) else None
        return Value(of_type("int1") if is_test else combined(parts).types, constant=known)

    def _constant(self, meaning: object, name: str = "") -> Value:
        if isinstance(meaning, int | float):
            return of_number(meaning)
        if isinstance(meaning, TritonName):
            is_dtype = meaning.leaf.startswith(("float", "bfloat", "fp", "int", "uint"))
            return Value(of_type(meaning.leaf) if is_dtype else frozenset())
        if meaning is None or isinstance(meaning, str):
            return Value(of_type(ABSENT) if meaning is None else frozenset())
        return self._given.get(name, Value(of_type(UNKNOWN_TYPE)))

    def _attribute(self, expression: ast.expr, owner: Value, attribute: str) -> Value:
        if attribute in ("dtype", "type", "element_ty", "scalar"):
            return Value(owner.types)
        if attribute in ("T", "value"):
            return one_of(unrelated(owner))
        is_size = attribute in ("shape", "numel")
        return Value() if is_size else self._constant(resolve(expression, self.function.scope))

    def _added(self, left: Value, right: Value, sign: int) -> Value:
        if rounds(left, right, sign):
            self.pin((left, right), "a sum that rounds it")
        terms = left.terms | {left.term(1), right.term(sign)}
        result = advanced(replace(peaks.added(left, right, sign), terms=terms), "sum")
        is_less_its_peak = result.role in ("shifted", "fall")
        return result if is_less_its_peak else compounded(result, left, right, spared="weight")

    def _arithmetic(self, op: type, left: Value, right: Value) -> Value:
        if op in (ast.Add, ast.Sub):
            return self._added(left, right, 1 if op is ast.Add else -1)
        result = combined([left, right])
        is_nearly_one = op is ast.Mult and any(
            0.5 <= abs(v.constant or 0) <= 2 for v in (left, right)
        )
        result = result if is_nearly_one else advanced(result, "product")
        # A softmax's decays, and its division by the total, undo the errors of its maxima.
        is_undone = op is ast.Div or "decay" in (left.role, right.role)
        result = compounded(result, left, right, spared="weight" if is_undone else None)
        # A large factor would bring a tiny value back.
        self._ask((trace for trace in result.traces if trace.tiny == "alone"), keeps_small=True)
        if op is ast.Div:
            self._is_whole_operand(right)
            self._shows_the_sign_of_zero(right, "a divisor")
            return replace(result, types=promoted(result.types, of_type("float32")))
        role, peak = peaks.of_product(left, right)
        return replace(result, role=role, peak=peak)

    def _is_whole_operand(self, value: Value) -> None:
        """Of a log, a root or a divisor, where 0 and a value just below it are far apart."""
        self._ask((trace for trace in value.traces if trace.tiny != "lost"), keeps_small=True)
        self._ask((trace for trace in value.traces if trace.exact != "lost"), keeps_exact=True)

    def _shows_the_sign_of_zero(self, value: Value, step: str) -> None:
        signed = (trace for trace in value.traces if trace.signs_zero and trace.tiny != "lost")
        self._ask(signed, discontinuity=f"{step}, where the sign of a zero shows")

    def _converted(self, value: Value, types: Types, step: str) -> Value:
        if coarse := coarse_type(types):
            self.pin(value, f"{step} {coarse}")
        self._ask(value.traces, guessed_destinations=guesses_in(types))
        if value.role != "weights" and any(typed.dtype != "float32" for typed in types):
            value = unrelated(value)  # Once rounded, no element need equal the maximum.
        traces = value.traces
        if are_halves(types):
            self._ask((t for t in traces if t.stage), finest=_finest(types))
            self._ask((t for t in traces if t.stage == "scaled"), is_scaled=True)
            traces = rounded_to_half(advanced(value, "rounding").traces)
        is_normal = value.is_never_subnormal or (bool(types) and all(t.is_integer for t in types))
        return replace(value, types=types, traces=traces, is_never_subnormal=is_normal)

    def _loaded(self, address: Value) -> Value:
        stored = (trace for name in address.pointers for trace in self._memory.get(name, ()))
        types = address.types if address.pointers else of_type(UNKNOWN_TYPE)
        return Value(types, traces=frozenset(stored))

    def _store(self, address: Value, value: Value) -> Value:
        earlier = self._loaded(address)
        traces = self._converted(value, earlier.types, "a store of").traces
        self._ask((t for t in traces if t.tiny not in ("summed", "lost")), keeps_small=True)
        self._ask((t for t in traces if t.exact == "shows"), keeps_exact=True)
        chains = [trace for trace in traces if trace.stage]
        self._ask(chains, finest=_finest(earlier.types), outputs=address.pointers)
        exponents = [trace for trace in chains if trace.stage in ("exponent", "weight")]
        others = [trace for trace in chains if trace not in exponents]
        self._ask(exponents, is_an_exponent=True)
        self._ask(others, is_stored=True)
        self._ask((trace for trace in others if trace.stage != "rounded"), finest="float32")
        self._memory |= dict.fromkeys(address.pointers, earlier.traces | traces)
        return earlier

    def _called(self, call: Call) -> Value:
        name, everything = call.name, combined(call.values)
        first = one_of(call.args[0] if call.args else next(iter(call.keywords.values()), ()))
        if name == "load" or name in steps.STORES:
            address = one_of(call.given(0, "pointer", first))
            if name in steps.STORES:
                return self._store(address, everything)
            loaded = self._loaded(address)
            other = self._converted(everything, loaded.types, "a cast to")
            return replace(loaded, traces=loaded.traces | other.traces)
        if name in ("to", "cast", "full"):
            value = call.given(1, "value") if name == "full" else call.given(0, "input")
            dtype = call.given(2 if name == "full" else 1, "dtype")
            if call.given(3, "bitcast") or (
                call.given(2, "fp_downcast_rounding") and name != "full"
            ):
                self.pin(everything, "a cast with options")
            return self._converted(one_of(value or ()), one_of(dtype or ()).types, "a cast to")
        if name in ("zeros", "zeros_like"):
            like = call.given(1, "dtype", first)
            return Value(one_of(like).types, is_never_subnormal=True, constant=0)
        if name in (*steps.KEEPS_ROWS, *steps.MOVES):
            return first if name in steps.KEEPS_ROWS else unrelated(first)
        if name == "where":
            self.pin(call.given(0, "condition", ()), "a mask")
            choices = [one_of(call.given(k, key, ())) for k, key in ((1, "x"), (2, "y"))]
            is_normal = all(choice.is_never_subnormal for choice in choices)
            return replace(combined(choices), is_never_subnormal=is_normal)
        if name in ("max", "min") and (len(call.args) > 2 or "return_indices" in call.keywords):
            return self._not_continuous(f"arg{name}", everything)
        if name in ("max", "maximum"):
            role, peak = peaks.of_maximum(call)
            return replace(everything, role=role, peak=peak)
        if name in steps.CHOICES:
            return everything
        return self._computed(call, first, everything)

    def _computed(self, call: Call, first: Value, everything: Value) -> Value:
        name = call.name
        if name in steps.EXPONENTIALS:
            everything = as_exponent(everything, first.role in ("shifted", "fall"))
        else:
            everything = advanced(everything, "other")
        if name == "dot":
            factors = {t for t in everything.traces if t.stage and t.tiny == "alone"}
            self._ask(factors, is_a_factor=True)
            traces = everything.traces - factors | summed(factors, {"alone": "summed"})
            everything = replace(everything, traces=traces)
        if name in ("sum", "cumsum") and (dtype := call.given(3, "dtype")):
            everything = self._converted(everything, dtype.types, "a cast to")
        if name in ("sin", "cos"):
            self.pin(everything, f"`{name}`, where a large angle's last bit decides the result")
            return Value(everything.types)
        if name == "sum" and first.role == "weights":
            role, peak = peaks.of_reduction(call, first)
            if role != "total":
                return replace(everything, role=role, peak=peak)
            traces = summed(everything.traces, {"weight": "lost"})
            return replace(everything, traces=traces, role=role, is_never_subnormal=True)
        if name == "cumsum":
            return everything
        if name in ("sum", "dot", "fma"):
            if name != "sum":
                self._ask((t for t in everything.traces if t.tiny == "alone"), keeps_small=True)
            if name == "fma":
                return self._added(everything, one_of(call.given(2, "z", ())), 1)
            return peaks.accumulated(everything, call.values)
        if name in steps.DIVISIONS and len(call.args) >= 2:
            return self._arithmetic(ast.Div, first, one_of(call.args[1]))
        if name in (*steps.EXPONENTIALS, *steps.SMOOTH, *steps.LOGS_AND_ROOTS):
            if name in steps.LOGS_AND_ROOTS:
                self._is_whole_operand(everything)
            if name in ("rsqrt", "pow"):
                self._shows_the_sign_of_zero(everything, f"`{name}`")
            traces, (role, peak) = through_a_function(everything.traces), peaks.NONE
            if name in steps.EXPONENTIALS:
                traces, (role, peak) = without_signs(traces), peaks.of_exponential(first)
            return Value(
                everything.types,
                traces=traces,
                role=role,
                peak=peak,
                is_never_subnormal=name in ("sqrt", "sqrt_rn"),
            )
        return self._not_continuous(name, everything)

    def _not_continuous(self, name: str, everything: Value) -> Value:
        self.pin(everything, f"`{name}`" if name else "a function that could not be read")
        if name == "float":
            return Value()
        if name in steps.COUNTS:
            counted = frozenset(typed for typed in everything.types if typed.dtype != NUMBER)
            return Value(counted | of_type("int32"), is_never_subnormal=True)
        return Value(of_type(UNKNOWN_TYPE))


def find_demands(
    kernel: Function, sites: Sequence[Spot], types: Mapping[str, Typed]
) -> dict[Spot, Demand]:
    """`types` are those of its arguments and unread globals. Only a pointer's is not a scalar."""
    given = {
        name: Value(
            frozenset([typed]),
            frozenset([] if typed.is_scalar else [name]),
            is_never_subnormal=typed.is_integer,
        )
        for name, typed in types.items()
    }
    arguments = {p.arg: given[p.arg] for p in parameters_of(kernel.definition) if p.arg in given}
    demands, obstacle = dict.fromkeys(sites, Demand()), None
    try:
        # Every branch counts, since a patch outlives one launch's constants.
        for case in flags.cases(kernel.definition):
            flow = _Flow(kernel, sites, given, case)
            flow.pin(flow.enter(kernel, [], arguments), "a caller that is not known")
            demands = {site: demand | flow.demands[site] for site, demand in demands.items()}
    except UnsupportedError as error:
        obstacle = f", since {error}"
    step = f"code that was not followed{obstacle or ''}"
    unknown = (of_type(UNKNOWN_TYPE),)
    return {
        site: demand
        if demand.operands and not obstacle
        else replace(
            Demand.strictest(len(site.operands)),
            discontinuity=step,
            operands=unknown * len(site.operands),
        )
        for site, demand in demands.items()
    }
