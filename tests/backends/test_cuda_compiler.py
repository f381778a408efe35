"""The CUDA backend through Triton's real compiler and launch path, for sm_90. No GPU is needed."""

import pytest
import torch

from autoselect.backends.layout import Layout, analyse
from autoselect.backends.protocol import default_settings
from autoselect.backends.targets import a3
from autoselect.core.dtypes import HALVES
from autoselect.formula import tree
from autoselect.formula.primitives import HARDWARE, PRIMITIVES
from autoselect.formula.program import Input, Program
from autoselect.formula.tree import apply
from autoselect.region import training
from autoselect.selection.recipe import Pick
from tests import launches, numerical
from tests.candidates import build, offered
from tests.catalogue import CATALOGUE, DTYPES, ROW_OPS, operands_for, subject_for
from tests.kernel import attention

pytestmark = pytest.mark.skipif(a3.is_installed(), reason="triton-ascend has no NVIDIA compiler")


@pytest.fixture
def cuda(monkeypatch):
    from tests.stand_ins.cuda import cuda_backend

    return cuda_backend(monkeypatch, "cpu:0")


@pytest.mark.parametrize("op", CATALOGUE)
@pytest.mark.slow
def test_every_variant_compiles_to_a_cubin(cuda, op):
    """A 16-bit kernel is the float32 one with casts, so each op takes one of the two half types."""
    dtype = DTYPES[1 + list(CATALOGUE).index(op) % 2]
    subject = subject_for(op, cuda, operands_for(op, (64, 1024), dtype))
    names = offered(subject)
    assert names
    for built in build(subject, names):
        compiled = built.kernel.compiled(subject.layout, default_settings(subject.launch_space))
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
        assert ".target sm_90" in compiled.asm["ptx"]
        assert "ld.global.v" in compiled.asm["ptx"], "loads should be vectorised"


@pytest.mark.parametrize("op", ROW_OPS)
@pytest.mark.slow
def test_every_variant_of_a_row_op_compiles_for_long_rows(cuda, op):
    subject = subject_for(op, cuda, [torch.empty(4, 200_000, dtype=torch.bfloat16)])
    names = offered(subject)
    assert len(names) >= 2
    for built in build(subject, names):
        compiled = built.kernel.compiled(subject.layout, default_settings(subject.launch_space))
        assert compiled.asm["cubin"].startswith(b"\x7fELF")


def test_same_program_is_recognised_and_a_different_one_is_not(cuda):
    subject = subject_for("silu", cuda, operands_for("silu", (64, 1024)))
    names = ["quotient", "quotient:half", "polynomial"]
    codes = [
        subject.machine_code(b, default_settings(subject.launch_space))
        for b in build(subject, names)
    ]
    assert codes[0] == codes[1] != codes[2]


def test_direct_launch_passes_what_tritons_own_launch_passes(cuda, monkeypatch):
    x = torch.empty(4097)
    subject = subject_for("exp", cuda, [x[:-1]])
    [built] = build(subject, ["builtin"])
    launch = built.launch(subject.layout, default_settings(subject.launch_space))
    launch(x, x[1:])
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", lambda *_, **__: pytest.fail("bound"))
    launch(x, x)
    through_jit, direct = cuda.api.events
    assert through_jit.grid == direct.grid == (4, 1, 1)
    assert through_jit.arguments[2:] == direct.arguments[2:] == (4096,)


def test_offsets_are_64_bit_only_past_the_int32_range(cuda):
    subject = subject_for("exp", cuda, [torch.empty(64)])
    [built] = build(subject, ["builtin"])
    for elements, wide in [(2**30, False), (2**31 - 1, True), (2**32, True)]:
        layout = Layout((elements,), (1,), 1, elements, ("full",), (0,))
        ttir = built.kernel.compiled(layout, default_settings(subject.launch_space)).asm["ttir"]
        assert ("tensor<1024xi64>" in ttir) == wide


@pytest.mark.slow
@pytest.mark.parametrize("region", launches.REGIONS)
def test_fused_regions_and_their_gradients_compile_and_launch(cuda, region):
    assert launches.launch_region(cuda, region, torch.bfloat16) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", numerical.ELEMENTARY)
def test_elementary_function_compiles(cuda, name):
    subject, built = numerical.elementary_subject(name, cuda)
    compiled = built.kernel.compiled(subject.layout, default_settings(subject.launch_space))
    assert compiled.asm["cubin"].startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.parametrize("name", numerical.ON_A_DEVICE)
def test_reductions_and_their_gradients_compile_and_launch(cuda, name, monkeypatch):
    # The stand-in computes nothing, so no gate can admit the softmax of a backward pass.
    monkeypatch.setattr(training, "admitted_variants", lambda *_: ([Pick("online")], []))
    function, make = numerical.ON_A_DEVICE[name]
    assert launches.launch_with_gradients(cuda, function, make()) >= 2


@pytest.mark.slow
def test_rewritten_attention_kernels_compile(cuda):
    codes = attention.compile_candidates(cuda)
    assert len(set(codes)) == len(codes) == 6


def test_users_product_is_not_contracted_into_their_next_step(cuda):
    assert "fma.rn.f32" not in launches.compiled_product_and_sum(cuda).asm["ptx"]


def ptx_of(cuda, formula, dtype):
    layout = analyse([torch.empty(4096)])
    [kernel] = cuda.compile([Program(tree.convert(formula, dtype), (Input(dtype),))])
    return kernel.compiled(layout, default_settings(cuda.launch_space(layout))).asm["ptx"]


@pytest.mark.parametrize("dtype", HALVES)
def test_product_is_contracted_unless_it_was_rounded_to_16_bits(cuda, dtype):
    x = tree.cast(tree.argument(0, dtype), "float32")
    square = apply("mul", x, x)
    rounded = tree.cast(tree.cast(square, dtype), "float32")
    assert "fma." in ptx_of(cuda, apply("add", square, x), dtype)
    assert "fma." not in ptx_of(cuda, apply("add", rounded, x), dtype)


@pytest.mark.parametrize(
    ("primitive", "instruction"),
    [
        *[(name, PRIMITIVES[name].ptx) for name in HARDWARE],
        *[("exp2", "ex2.approx.ftz.f32"), ("rsqrt", "rsqrt.approx.ftz.f32")],
        *[("exp", "ex2.approx.f32"), ("sqrt", "sqrt.approx.ftz.f32")],
    ],
)
def test_primitive_is_the_instruction_that_it_is_judged_as(cuda, primitive, instruction):
    program = Program(apply(primitive, tree.argument(0, "float32")), (Input("float32"),))
    [kernel], layout = cuda.compile([program]), analyse([torch.empty(4096)])
    compiled = kernel.compiled(layout, default_settings(cuda.launch_space(layout)))
    assert instruction in compiled.asm["ptx"]
    flushes = cuda.instructions.approximations[primitive].flushes_subnormals
    assert flushes == (".ftz" in instruction)
