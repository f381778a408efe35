"""The values of what Huawei's compiler makes, with its HIVM run on the CPU."""

import re

import pytest
import torch

from autoselect import autoselect, configure, decisions, ops
from autoselect.backends import contract, triton_source
from autoselect.backends.layout import analyse
from autoselect.backends.protocol import default_settings
from autoselect.backends.targets import a3
from autoselect.backends.targets.hivm import library
from autoselect.backends.targets.hivm.machine import Kernel
from autoselect.catalogue import published
from autoselect.core.dtypes import short_name
from autoselect.formula import primitives, tree
from autoselect.formula.program import Input, Program
from autoselect.precision import probes
from autoselect.selection.recipe import IN_HALF
from autoselect.tools import as_compiled, survey
from tests import launches, numerical
from tests.candidates import admit, build, offered
from tests.catalogue import CATALOGUE, DTYPES, ROW_OPS, operands_for, subject_for
from tests.model.test_wider_regions import ONE_KERNEL, add_and_norm
from tests.processes import ROOT
from tests.torch_versions import IS_TORCH_2_7

pytestmark = pytest.mark.ascend_compiler

# Their docstrings say how each goes wrong, in any dtype.
UNSAFE = {
    "relu": {"half_sum", "max_zero", "where_positive"},
    "sigmoid": {"exp_ratio"},
    "tanh": {"exp_ratio", "scaled_sigmoid", "one_minus_ratio"},
    "gelu": {"error_function"},
    "sqrt": {"times_rsqrt"},
    "mish": {"ratio"},
    "minimum": {"builtin", "where_less"},
    "maximum": {"builtin", "where_greater"},
}
# These lose only what float16 cannot hold anyway.
UNSAFE_BEYOND_FLOAT16 = {
    "tanh": {"library", "clamped_ratio"},
    "normalise": {"reciprocal", "inline_reciprocal"},
}
# The A3 computes exp2 and log2 through exp and log, so whole powers are off in their last bits.
UNSAFE_IN_FLOAT32 = {
    "exp2": {"builtin", "exp_ln2"},
    "log2": {"builtin", "log_log2e"},
    "log10": {"log_log10e"},
    "sqrt": {"inverse_rsqrt"},
    "gelu_tanh": {"library"},
}
# Huawei's library has log1p as log(1 + x) and expm1 as exp(x) - 1, which both lose a small x.
CANCELLING_LIBRARY = {"log1p", "expm1", "softplus", "mish", "elu"}
# Emulating their long reduction on every probe takes a minute, so they have a shorter test.
PERIODIC = ("sin", "cos")


def verdict_as_compiled(op, dtype, name):
    definition = getattr(ops, op)._definition
    programs = {pick.name: program for pick, program in survey.programs(definition, dtype)}
    return as_compiled.judge(programs[name], as_compiled.oracle_for(definition, dtype, "default"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", [op for op in CATALOGUE if op not in PERIODIC])
def test_every_variant_goes_through_the_gate_as_compiled(npu, op, dtype):
    subject = subject_for(op, npu, operands_for(op, (48, 512), dtype))
    admitted, outcomes = admit(subject, names := offered(subject))
    statuses = {name: outcomes[name].status for name in names}
    assert admitted and set(statuses.values()) <= {"untimed", "duplicate", "rejected"}, outcomes
    rejected = {n for n, status in statuses.items() if status == "rejected" and IN_HALF not in n}
    unsafe = set(UNSAFE.get(op, ()))
    if dtype != torch.float16:
        unsafe |= UNSAFE_BEYOND_FLOAT16.get(op, set())
    if dtype == torch.float32:
        unsafe |= UNSAFE_IN_FLOAT32.get(op, set()) | ({"short_polynomial"} & set(names))
    library = {"library"} if op in CANCELLING_LIBRARY else set()
    torch_cancels_too = op == "elu" and IS_TORCH_2_7
    may_pass = library if dtype == torch.float16 or torch_cancels_too else set()
    assert rejected | may_pass == unsafe | library
    for row in (r for r in published.replacements() if (r.op, r.dtype) == (op, subject.dtype)):
        suffix = "" if dtype == torch.float32 else IN_HALF
        assert {variant + suffix for variant in (*row.slower, *row.faster)} <= set(names)
    given = operands_for(op, (31, 496), dtype)
    expected = CATALOGUE[op][0](*(x.double() for x in given)).to(dtype)
    ragged = subject_for(op, npu, given)
    for built in build(ragged, admitted):
        [result] = built.run(ragged.operands, ragged.layout, default_settings(ragged.launch_space))
        torch.testing.assert_close(result, expected, msg=built.candidate.name)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", ROW_OPS)
def test_every_variant_of_a_row_op_goes_through_the_gate_as_compiled(npu, op, dtype):
    """In bfloat16 the rows are too long for one tile, and are read in passes."""
    columns = 4200 if dtype == torch.bfloat16 else 300
    subject = subject_for(op, npu, [torch.empty(4, columns, dtype=dtype)])
    admitted, outcomes = admit(subject, offered(subject))
    refused = {o.name: o.status for o in outcomes.values() if o.name not in admitted}
    may_be_imprecise = {"unshifted", "one_subtraction", "one_pass", "two_pass", "short_polynomial"}
    assert admitted and not {"unshifted", "one_pass"} & set(admitted), outcomes
    for name, status in refused.items():
        assert status == "duplicate" or (status == "rejected" and name in may_be_imprecise), (
            outcomes[name]
        )


FURTHER_STEPS = {
    **{name: ONE_KERNEL[name] for name in ("masked", "leaky", "written softmax")},
    "wave": (lambda x: x.abs().sin() * x.cos(), lambda: [torch.randn(99).half()]),
    "power": (lambda x, y: (x.abs() + 0.1) ** 1.5 * y, lambda: list(torch.randn(2, 99))),
}


@pytest.mark.parametrize("name", FURTHER_STEPS)
def test_further_steps_pass_the_gate_as_compiled(only_device, kernels_win, name):
    function, make = FURTHER_STEPS[name]
    given = make()
    rtol = 2e-3 if given[0].dtype == torch.float16 else 1e-4
    with configure(budget_s=1e-3):
        result = autoselect(function)(*given)
    torch.testing.assert_close(result, function(*given), rtol=rtol, atol=1e-4)
    assert decisions()[0].winner != "torch", decisions()[0].candidates


@pytest.mark.parametrize("op", PERIODIC)
def test_sine_of_any_size_is_right_as_compiled_where_huaweis_own_is_not(npu, op):
    zeros = torch.arange(2000, dtype=torch.float64) * torch.pi / 2
    x = torch.cat([*probes.few_operands(["float32"]), zeros.float(), (zeros * 2**20).float()])
    subject = subject_for(op, npu, [x])
    oracle, settings = subject.rule.oracle([x]), default_settings(subject.launch_space)
    for built in build(subject, [f"{op}_of_any_size", "builtin"]):
        verdict = oracle.judge(built.run([x], subject.layout, settings))
        assert verdict.passed == (built.candidate.name != "builtin"), verdict.reason


def test_region_stays_with_torch_where_huaweis_library_is_off(only_device, kernels_win):
    def function(x):
        return 10.0 ** x.relu()

    fault = "100.000008 at x0=2, expected 100"
    x = torch.arange(5.0)
    with configure(budget_s=1e-3):
        assert torch.equal(autoselect(function)(x), function(x))
    [decision] = decisions()
    assert decision.winner == "torch"
    assert any(fault in str(candidate.reason) for candidate in decision.candidates)


@pytest.mark.parametrize("name", numerical.ELEMENTARY)
def test_elementary_function_passes_the_gate_as_compiled(npu, name):
    subject, built = numerical.elementary_subject(name, npu, sines="{}_of_any_size")
    operands = probes.few_operands(["float32"] * numerical.ELEMENTARY[name])
    results = built.run(operands, analyse(operands), default_settings(subject.launch_space))
    verdict = subject.rule.oracle(operands).judge(results)
    assert verdict.passed, verdict.reason


@pytest.mark.parametrize("name", numerical.ON_A_DEVICE)
def test_reductions_and_their_gradients_pass_the_gate_as_compiled(only_device, kernels_win, name):
    function, make = numerical.ON_A_DEVICE[name]
    given = make()
    with configure(budget_s=1e-3):
        results = [autoselect(function)(*given), function(*given)]
    [decision] = decisions()
    assert decision.winner != "torch", decision.candidates
    wanted = [x for x in given if x.requires_grad]
    found = [(y, *torch.autograd.grad(y, wanted, torch.ones_like(y))) for y in results]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_region_with_two_results_passes_the_gate_as_compiled(only_device, kernels_win):
    given = [*torch.randn(2, 37, 300).bfloat16(), torch.randn(300).bfloat16()]
    with configure(budget_s=1e-3):
        torch.testing.assert_close(autoselect(add_and_norm)(*given), add_and_norm(*given))
    assert [decision.winner != "torch" for decision in decisions()] == [True]


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("region", launches.REGIONS)
def test_fused_regions_pass_the_gate_as_compiled(only_device, kernels_win, region, dtype, training):
    function, given = launches.REGIONS[region][0], launches.region_operands(region, dtype, training)
    with configure(budget_s=1e-3):
        results = [autoselect(function)(*given), function(*given)]
    [decision] = decisions()
    assert decision.winner != "torch", decision.candidates
    assert not [c for c in decision.candidates if c.status in ("failed", "unsupported")]
    slack = {"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {"rtol": 0.04, "atol": 0.04}
    torch.testing.assert_close(*results, **slack)
    if training:
        before = only_device.api.launches
        gradients = [torch.autograd.grad(y, given, torch.ones_like(y) / 64) for y in results]
        assert only_device.api.launches == before + 1
        torch.testing.assert_close(*gradients, **slack)


@pytest.mark.parametrize("check", contract.CHECKS)
def test_backend_keeps_the_contract_as_compiled(npu, check):
    assert contract.CHECKS[check](npu) is None


@pytest.mark.parametrize(
    ("op", "right", "broken", "reason"),
    [
        ("exp", "column < columns", "column <= columns", "it reaches outside argument"),
        ("exp", "column < columns", "column < columns // 64 * 64", "output unwritten"),
        ("normalise", "(row < rows)[:", "(row <= rows)[:", "it reaches outside argument"),
        ("normalise", "(column < columns)[", "(column < columns - 1)[", "output unwritten"),
    ],
)
def test_tail_mask_broken_on_purpose_fails_the_check(op, right, broken, reason, monkeypatch):
    variant, source = "builtin" if op == "exp" else "divide", triton_source.kernel_source
    assert verdict_as_compiled(op, "bfloat16", variant).passed
    monkeypatch.setattr(a3, "compile_program", a3.compile_program.__wrapped__)
    monkeypatch.setattr(
        triton_source, "kernel_source", lambda *a: source(*a).replace(right, broken)
    )
    assert reason in verdict_as_compiled(op, "bfloat16", variant).reason


def test_last_tile_runs_at_the_end_of_the_int32_range(npu):
    elements = 2**31 - 1
    x, out = torch.empty(2, elements, dtype=torch.float16)  # Only the last pages are touched.
    x[-5000:], out[-5000:] = -2, 0
    subject = subject_for("abs", npu, [x])
    [built] = build(subject, ["builtin"])
    compiled = built.kernel.compiled(analyse([x]), default_settings(subject.launch_space))
    tiles = 2**31 // 4096
    Kernel(compiled.kernel.decode()).run_program(tiles - 1, (tiles, 1, 1), out, x, elements)
    assert out[-5000:].tolist() == [0] * 905 + [2] * 4095


def test_program_with_an_unknown_instruction_has_no_verdict_and_says_why(monkeypatch):
    monkeypatch.setattr(library, "routine", library.routine.__wrapped__)
    monkeypatch.delitem(library._INSTRUCTIONS, "abs")
    builtin, *_ = survey.on_a3(ops.abs._definition, "float32")
    assert (builtin["compiles"], builtin["precise"]) == (True, None)
    assert builtin["reason"] == "not run, since the compiled program calls vabs_1d_float"


@pytest.mark.parametrize("name", primitives.LIBRARY)
def test_library_function_as_compiled_is_the_function(name):
    x = torch.linspace(0.05, 1.45, 5000)
    formula = tree.apply("library", tree.argument(0, "float32"), value=name)
    result = as_compiled.run(Program(formula, (Input("float32"),)), [x])
    torch.testing.assert_close(result, getattr(torch, name)(x))


@pytest.mark.parametrize("row", published.replacements(), ids=lambda row: str(row.row))
def test_docs_give_each_published_row_the_verdict_of_its_compiled_program(row):
    suffix = "" if row.dtype == "float32" else IN_HALF
    verdicts = [verdict_as_compiled(row.op, row.dtype, name + suffix) for name in row.faster]
    stated = "; ".join(dict.fromkeys(verdict.reason or "precise" for verdict in verdicts))
    docs = (ROOT / "docs" / "ascend.md").read_text()
    [cells] = re.findall(rf"^\| {row.row} \| (.*) \|$", docs, re.MULTILINE)
    what, *_, verdict = cells.split(" | ")
    assert (what, verdict) == (f"{row.op}, {short_name(row.dtype)}", stated)
