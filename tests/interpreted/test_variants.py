"""Three routes to one value: a variant as written, its generated kernel, and its C translation."""

import pytest
import torch
import triton
import triton.language as tl

from autoselect import decisions, ops
from autoselect.backends import backend_for, contract, triton_source
from autoselect.backends.protocol import default_settings
from autoselect.runtime import tensor_calls
from tests import launches
from tests.candidates import build, offered
from tests.catalogue import CATALOGUE, operands_for, outcome, subject_for

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    1e-8,
    30.0,
    -30.0,
    100.0,
    -100.0,
    3e38,
    float("inf"),
    -float("inf"),
    float("nan"),
]


@triton.jit
def as_written(
    out, x, y, variant: tl.constexpr, arity: tl.constexpr, numbers: tl.constexpr, size: tl.constexpr
):
    lanes = tl.arange(0, size)
    if arity == 1:
        tl.store(out + lanes, variant(tl.load(x + lanes), *numbers))
    else:
        tl.store(out + lanes, variant(tl.load(x + lanes), tl.load(y + lanes)))


def run(backend, op, name, operands):
    subject = subject_for(op, backend, operands)
    [built] = build(subject, [name])
    settings = default_settings(subject.launch_space)
    # Few programs, so that each loops over several tiles.
    settings |= {"programs_per_core": 1} if "programs_per_core" in settings else {}
    return built.run(subject.operands, subject.layout, settings)[0]


def interpretable(op):
    """The interpreter has no maths library."""
    found = {n: v.jit for n, v in getattr(ops, op)._definition.variants.items() if n != "library"}
    assert found
    return found


@pytest.mark.parametrize("op", CATALOGUE)
def test_c_translation_and_generated_kernel_match_the_variant_as_written(interpreted, op):
    special = torch.tensor(SPECIAL)
    noise = torch.randn(2, 512 - len(SPECIAL) ** 2, generator=torch.Generator().manual_seed(0)) * 4
    x, y = torch.cat([torch.cartesian_prod(special, special).T, noise], 1).contiguous()
    definition = getattr(ops, op)._definition.usual
    arity = definition.arity
    operands = [x[:, None], y] if op == "normalise" else [x, y][:arity]
    for name, variant in interpretable(op).items():
        expected = torch.empty(512)
        as_written[(1,)](expected, x, y, variant, arity, definition.constants[1:], 512)
        generated = run(interpreted, op, name, operands).flatten()
        torch.testing.assert_close(generated, expected, rtol=1e-6, atol=0, equal_nan=True, msg=name)
        if name.endswith("_of_any_size"):  # It branches, so it has no C translation.
            torch.testing.assert_close(generated, CATALOGUE[op][0](x), equal_nan=True)
            continue
        # The interpreter's maximum keeps NaN even by default, unlike compiled Triton's.
        comparable = ~(x.isnan() | y.isnan()) if op in ("relu", "minimum", "maximum") else x == x
        translated = run(backend_for(torch.device("cpu")), op, name, operands).flatten()
        torch.testing.assert_close(
            translated[comparable],
            expected[comparable],
            rtol=1e-5,
            atol=1e-6,
            equal_nan=True,
            msg=name,
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", CATALOGUE)
def test_kernels_are_right_with_more_tiles_than_programs_and_a_ragged_tail(interpreted, op, dtype):
    operands = operands_for(op, (71, 301), dtype)
    expected = CATALOGUE[op][0](*(operand.double() for operand in operands))
    # The interpreter's bfloat16 arithmetic is wrong, so that dtype is only run widened.
    checked = []
    for suffix in ("", ":half") if dtype == torch.float16 else ("",):
        for name in interpretable(op):
            names = offered(subject_for(op, interpreted, operands))
            # The interpreter's float16 erf returns float64 data, and the store overruns.
            if name + suffix in names and not (
                suffix and name in ("error_function", "builtin") and op in ("gelu", "erf")
            ):
                rtol = 3e-4 if dtype == torch.float32 else 1e-2
                result = run(interpreted, op, name + suffix, operands).double()
                torch.testing.assert_close(
                    result, expected, rtol=rtol, atol=5e-3 if suffix else 1e-6, msg=name + suffix
                )
                checked.append(name)
    assert checked


# Telling programs apart needs machine code, and the compiler tests cover it.
@pytest.mark.parametrize("check", sorted(contract.CHECKS.keys() - {"tells_programs_apart"}))
def test_backend_keeps_the_contract(interpreted, check):
    assert contract.CHECKS[check](interpreted) is None


def test_64_bit_offsets_give_the_same_values(interpreted, monkeypatch):
    monkeypatch.setattr(triton_source, "_INT32_SAFE", 0)
    for op, variant in [("exp", "builtin"), ("normalise", "divide")]:
        operands = operands_for(op, (71, 301))
        torch.testing.assert_close(
            run(interpreted, op, variant, operands), CATALOGUE[op][0](*operands)
        )


@pytest.mark.parametrize("region", launches.REGIONS)
def test_fused_regions_and_their_gradients_match_eager(interpreted, region):
    subject = launches.training_subject(interpreted, region, torch.float32)
    results = [
        f(*subject.operands) for f in (launches.safe_formulation(subject), subject.region.original)
    ]
    grad = torch.randn_like(results[0])
    torch.testing.assert_close(*results)
    gradients = [torch.autograd.grad(result, subject.operands, grad) for result in results]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_whole_selection_runs_on_a_triton_backend(interpreted, monkeypatch, favour):
    monkeypatch.setattr(tensor_calls, "backend_for", lambda device: interpreted)
    favour("exp_ratio", "reciprocal")
    x = torch.linspace(-100, 100, 9001).half()
    torch.testing.assert_close(ops.sigmoid(x), torch.sigmoid(x))
    [decision] = decisions()
    assert decision.winner == "reciprocal"
    assert "block" in decision.settings
    assert outcome(decision, "exp_ratio").reason == "NaN at x=88.75, expected 1"

    interpreted.can_read = lambda tensor: False  # As for a private storage format.
    assert torch.equal(ops.sigmoid(x), torch.sigmoid(x))


def test_variant_that_only_triton_can_run_is_gated_and_wins(interpreted, monkeypatch, kernels_win):
    from autoselect import Op

    monkeypatch.setattr(tensor_calls, "backend_for", lambda device: interpreted)
    magnitude = Op("magnitude", torch.abs)

    @magnitude.variant
    @triton.jit
    def unsigned(x):
        return (x.to(tl.uint32, bitcast=True) << 1 >> 1).to(tl.float32, bitcast=True)

    x = torch.randn(5000).half()
    assert torch.equal(magnitude(x), x.abs())
    assert decisions()[0].winner == "unsigned"
