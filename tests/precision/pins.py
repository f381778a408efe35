"""Digests of what the gate does, which no comment or refactoring changes.

They sample its behaviour, so a new rule needs a case here.
`python -m tests.precision.pins` stores them. It changes none unless GATE_VERSION has been raised.
The rules are tried on arithmetic that every processor rounds alike.
"""

import hashlib
import itertools
import json
import sys
from pathlib import Path

import torch

from autoselect import Tolerance
from autoselect.backends.instructions import NVIDIA
from autoselect.backends.layout import layout_of
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.registry import BUILT_IN
from autoselect.core.digest import digest
from autoselect.core.dtypes import FLOATS
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.precision import agreement, probes, region_probes, rows, trial_data
from autoselect.precision.bounds import bound_for
from autoselect.precision.chains import ChainRule, Operand
from autoselect.precision.demands import Demand
from autoselect.precision.gate import GATE_VERSION, gate
from autoselect.precision.op_rule import OpRule
from autoselect.precision.regions import RegionRule
from autoselect.precision.sites import MODERATE, NO_NAN, SiteRule
from autoselect.region.region import region_of

FILE = Path(__file__).with_name("pins.json")
TOLERANCES = ("default", "strict", "loose", Tolerance(1e-3), Tolerance(0, 1e-3))
# Ways for a result to be wrong, in float64.
FAULTS = (
    lambda y: y,
    *(lambda y, by=by: y * (1 + by) for by in (2**-22, 2**-12, 2**-4)),
    *(lambda y, by=by: y + by for by in (1e-33, 1e-7)),
    lambda y: y.where(y.abs() > 1e-38, 0),
    lambda y: y.where(y != 0, -y),
    lambda y: y.nan_to_num(0, torch.inf, -torch.inf),
    lambda y: y.where(y.abs() < 3e4, y * torch.inf),
)


def of_values(values):
    """NaNs are equal whatever their bits."""
    tensors = (torch.as_tensor(x).double().nan_to_num(0.123) for x in values)
    return [[x.shape, hashlib.sha256(x.numpy().tobytes()).hexdigest()] for x in tensors]


def as_dtype(*shapes, dtype):
    return [torch.ones(shape, dtype=getattr(torch, dtype)) for shape in shapes]


def probe_values():
    for dtype in FLOATS:
        for accesses in ("full", "full full full", "full row", "full column", "full scalar"):
            yield of_values(probes.operands([dtype] * len(accesses.split()), accesses.split(), 1))
        yield of_values([probes.scalar_values(dtype)])
        for columns in (64, 40_000):
            yield [of_values(made) for made, _ in rows.probe_rows(dtype, columns, weights=1)]
        for reduces, tolerance, n in ((0, "default", 40), (0, "loose", 40), (1, "default", 5000)):
            operands = as_dtype((8, n), (n,), (), dtype=dtype)
            layout = layout_of(operands, bool(reduces))
            noise = region_probes.noise(operands, layout)
            cases = region_probes.hard(operands, layout, bound_for(tolerance, dtype))
            cases += [region_probes.whole_numbers(noise, layout)]
            yield list(map(of_values, [*cases, *region_probes.at_every_scale(noise, layout)]))
    beside = as_dtype((8, 40), (), dtype="float16")
    oracles = OpRule(BUILT_IN["div"], "default").on_probes(beside, layout_of(beside))
    yield of_values(oracle.operands[1] for oracle in oracles)
    flat = [torch.ones(9)]
    yield list(map(of_values, region_probes.hard(flat, layout_of(flat), bound_for("loose", dtype))))
    yield of_values(probes.moderate_operands(2))
    yield of_values([probes.moved_into((0.5, 3.0), torch.linspace(-64, 64, 129))])
    noise = [trial_data.noise_like(torch.empty(700, 300), 1, positive=False)]
    yield of_values(trial_data.Sample(layout_of(noise), noise[0].device).of_operands(noise))


def bounds():
    for case in itertools.product(TOLERANCES, FLOATS, (0.0, 1e-4)):
        yield [
            list(vars(each).values())
            for each in (bound_for(*case), bound_for(*case).with_flushing())
        ]


def judged(oracle, truths, dtype):
    """The verdict on each fault of the last result."""
    *earlier, last = truths
    for fault in FAULTS:
        verdict = oracle.judge([x.to(getattr(torch, dtype)) for x in (*earlier, fault(last))])
        yield verdict.error, verdict.passed


def in_float64(function):
    return lambda *operands: function(*(x.double() for x in operands)).to(operands[0].dtype)


def op_rule():
    def centred(x):
        return x - x.mean(-1, keepdim=True)

    ops = [
        Definition("thirds", lambda x: x / 3, lambda x: x / 3),
        Definition("inverse", lambda x: 1 / x, lambda x: 1 / x),
        Definition("overflows", lambda x: x * x / x, lambda x: x * 1, built_in=True),
        Definition("cancels", lambda x: (x + 1) - 1, lambda x: x * 1, built_in=True),
        Definition(
            "centred", in_float64(centred), centred, of_rows=True, row_slack=1e-5, built_in=True
        ),
        Definition(
            "loses",
            in_float64(lambda x: (x + 2**29) - 2**29),
            torch.clone,
            of_rows=True,
            built_in=True,
        ),
    ]
    for op, dtype, tolerance in itertools.product(ops, FLOATS, TOLERANCES[:3]):
        rule = OpRule(op, tolerance)
        if op.reduces:
            [x], _ = next(rows.probe_rows(dtype, 16, weights=0))
            x = x[x.abs().amax(-1) < 1e5]  # Beyond that, the order of a sum would show.
        else:
            x = probes.operands([dtype], ["full"])[0]
            x = torch.cat([x[:200], x[:: len(x) // 2000]])
        for oracle in (rule.oracle([x]), rule.on_sample([x[:20]])):
            [given] = oracle.operands
            yield list(judged(oracle, [op.reference(given.double())], dtype))
            yield oracle.judge([op.incumbent(given)]).error


def region_rule():
    op = Definition("quotient", lambda x, y: x / y, lambda x, y: x / y)
    for dtype, tolerance, wanted in itertools.product(FLOATS, TOLERANCES[:3], ([], [0])):
        operands = [x[:: len(x) // 64, :64] for x in probes.operands([dtype] * 2, ["full"] * 2)]
        region, layout = region_of(op, operands[0].dtype), layout_of(operands)
        rule = RegionRule(
            region.code, region.written, "elements", (), operands, layout, tolerance, 0, wanted
        )
        yield of_values([rule.incoming_gradient(layout)])
        _, *ordinary = rule.on_probes(operands, layout)
        for oracle in (
            *ordinary[:2],
            rule.on_sample(operands, torch.ones(64, 64) if wanted else None),
        ):
            x, y = (each.double() for each in oracle.operands)
            yield list(judged(oracle, [x / y, *([oracle.grad / y] if wanted else [])], dtype))


def site_rule():
    op, asks = BUILT_IN["div"], Demand.strictest(2)
    x, y = tree.arguments(["float32"] * 2)
    for demand, promises in itertools.product((Demand(), asks), ((), (NO_NAN, MODERATE))):
        rule = SiteRule(op, x / y, ["float32"] * 2, "float32", "default", demand, promises)
        forms = (
            x * (1 / y),
            x * 2.0**80 / (y * 2.0**80),
            x * 2.0**90 / (y * 2.0**90),
            x / y + 1e-33,
        )
        yield [[verdict.error, verdict.passed] for verdict in map(rule.judge, forms)]
    same, nearly = Definition("same", torch.clone, torch.clone), x * (1 + 2.0**-22)
    rule = SiteRule(same, nearly, ["bfloat16"], "float32", "default", asks, ())
    yield of_values([rule._oracle.expected])


def chain_rule():
    x, y = tree.arguments(["float32"] * 2)
    written = tree.apply("sigmoid", x * y)
    forms = [
        1 / (1 + tree.apply("exp2", x * (y * -1.4426950408889634))),
        tree.apply("rcp_approx", 1 + tree.apply("exp", -(x * y))),
        tree.apply("tanh_approx", x * y * 0.5) * 0.5 + 0.5,
        written + 3e-5,
        written * (1 + 2.0**-9),
    ]
    demands = [Demand.strictest(2), Demand(is_an_exponent=True), Demand(is_stored=True)]
    demands.append(Demand(finest="float32", is_stored=True, is_a_factor=True))
    for demand, is_ordinary in itertools.product(demands, (False, True)):
        operands = (Operand(), Operand(is_ordinary=is_ordinary))
        rule = ChainRule(written, operands, "default", demand, frozenset(), NVIDIA)
        yield [rule.screen(form).passed for form in forms]
    yield of_values(probes.mixed_operands(["float32", "bfloat16"], 256))


def agreement_rules():
    x = torch.arange(1.0, 100)
    for by in (2.0**-k * m for k in range(2, 25) for m in (1, 1.25, 1.5)):
        off = x * (1 + by)
        yield agreement.agree_despite_order(off, x)
        yield agreement.agree_to_last_place(off.double().numpy(), x.double().numpy(), x.dtype)
        yield [agreement.judge_written("x", [(off, x)], "default", s).error for s in (0, 0.01)]


def verdict_on(name, variant):
    op = BUILT_IN[name].usual
    operands, formula = op.example((2, 64), "float32", "cpu"), op.formula_in_float32(variant)
    oracles = OpRule(op, "default").on_probes(operands, layout_of(operands, op.reduces))
    return gate(lambda oracle: [evaluate(formula, oracle.operands)], oracles)


def of_op(op):
    """Its reference to five digits, and the slack that its record grants."""
    usual, sizes = op.usual, torch.tensor([0, 1e-30, 1e-6, 0.3, 1.1, 2.7, 9.1, 21, 93, 1e6])
    x = torch.cat([sizes, -sizes]).double()
    others = [x.roll(k) for k in range(1, usual.arity)]
    values = [f"{value + 0:.4e}" for value in usual.reference(x, *others).tolist()]
    return [values, op.atol, op.row_slack, op.domain, op.may_be_inexact, op.signs_zero]


PARTS = {
    "probes": lambda: list(probe_values()),
    "bounds": lambda: list(bounds()),
    "rule for ops": lambda: list(op_rule()),
    "rule for regions": lambda: list(region_rule()),
    "rule for sites": lambda: list(site_rule()),
    "rule for chains": lambda: list(chain_rule()),
    "rules of agreement": lambda: list(agreement_rules()),
    **{f"reference of {name}": lambda op=op: of_op(op) for name, op in BUILT_IN.items()},
}


def stored():
    return json.loads(FILE.read_text())


if __name__ == "__main__":
    before, pins = stored(), {name: digest(part()) for name, part in PARTS.items()}
    changed = [name for name, pin in pins.items() if before["pins"].get(name, pin) != pin]
    if changed and before["version"] >= GATE_VERSION:
        sys.exit(f"Changed: {', '.join(changed)}. Raise GATE_VERSION first.")
    FILE.write_text(json.dumps({"version": GATE_VERSION, "pins": pins}, indent=1) + "\n")
