"""The NPU backend on Huawei's own compiler, through triton-ascend's real launch path."""

import itertools
import json

import pytest
import torch

from autoselect.backends.layout import Layout
from autoselect.backends.npu import explain_ascend_failure
from autoselect.backends.protocol import default_settings
from autoselect.backends.targets import a3
from autoselect.catalogue import published
from autoselect.core.errors import CompileError
from tests import launches
from tests.candidates import build
from tests.catalogue import CATALOGUE, operands_for, subject_for
from tests.kernel import attention
from tests.processes import cli
from tests.stand_ins.ascend import npu_backend

pytestmark = pytest.mark.ascend_compiler


def launch(npu, subject, name):
    """Launches one candidate, and returns the vector instructions that were loaded."""
    [built] = build(subject, [name])
    settings = default_settings(subject.launch_space)
    out = torch.empty_like(subject.operands[0])
    built.launch(subject.layout, settings)(out, *subject.operands)
    assert npu.api.events[-1].arguments[0] is out
    return a3.read_hivm(built.kernel.compiled(subject.layout, settings).kernel.decode())


@pytest.mark.parametrize("row", [row for row in published.replacements() if row.is_one_program])
def test_published_rows_whose_sides_are_one_program_are_duplicates(npu, row):
    subject = subject_for(row.op, npu, operands_for(row.op, (300, 1000), getattr(torch, row.dtype)))
    slower, faster = (launch(npu, subject, side[0]) for side in (row.slower, row.faster))
    assert slower.digest == faster.digest


def test_backend_races_one_of_two_variants_with_the_same_binary(npu):
    subject = subject_for("normalise", npu, operands_for("normalise", (300, 1000)))
    built = build(subject, ["reciprocal", "inline_reciprocal", "divide"])
    codes = [subject.machine_code(each, default_settings(subject.launch_space)) for each in built]
    assert codes[0] == codes[1] != codes[2]


def test_nan_propagating_maximum_is_one_instruction_and_the_default_is_many(npu):
    subject = subject_for("maximum", npu, operands_for("maximum", (300, 1000)))
    assert len(launch(npu, subject, "propagating").instructions) == 1
    assert len(launch(npu, subject, "builtin").instructions) >= 7


@pytest.mark.parametrize("op", CATALOGUE)
def test_every_setting_for_the_largest_shapes_fits_or_names_the_buffer(monkeypatch, op):
    """In bfloat16, which needs buffers for its casts as well."""
    npu = npu_backend(monkeypatch, computes=False)
    subject = subject_for(op, npu, operands_for(op, (300, 1000), torch.bfloat16))
    rows, columns = (2**16, 2**16) if op == "normalise" else (1, 2**32)
    strides = (columns, 1) if op == "normalise" else subject.layout.row_strides
    largest = Layout((rows, columns), (columns, 1), rows, columns, subject.layout.accesses, strides)
    space = npu.launch_space(largest)
    points = [dict(zip(space, point, strict=True)) for point in itertools.product(*space.values())]
    for built in build(subject, list(subject.op.variants)):
        overflowing = set()
        for settings in points:
            compiled_as = (settings["block"], settings["multibuffer"])
            try:
                if compiled_as not in overflowing:
                    built.launch(largest, settings)(subject.operands[0], *subject.operands)
                    assert 0 < npu.api.events[-1].grid[0] <= 48
            except CompileError as error:
                assert "overflows the Unified Buffer" in str(error)
                overflowing.add(compiled_as)
        assert all(block > 4096 for block, _ in overflowing), built.candidate.name


def test_block_too_big_for_the_chip_fails_with_its_size(npu):
    subject = subject_for("log", npu, operands_for("log", (300, 1000)))
    settings = default_settings(subject.launch_space) | {"block": 32768}
    with pytest.raises(CompileError, match=r"it needs \d+ KiB of 192"):
        build(subject, ["polynomial"])[0].launch(subject.layout, settings)


def test_compile_failure_names_its_cause_and_not_the_missing_last_stage():
    log = "[ERROR] Cannot find hivmc under $PATH\nerror: 'hivm.hir.vcast' op is not supported\n"
    assert explain_ascend_failure(RuntimeError(log)) == log.splitlines()[1]


def test_rewritten_attention_kernels_compile(npu):
    codes = attention.compile_candidates(npu)
    assert len(codes) == 6
    assert len(set(codes)) >= 4


def test_compile_command_reports_instructions_blocks_duplicates_and_gains():
    done = cli("compile", "--target", "a3", "--ops", "exp2", "--dtypes", "fp32", "--format", "json")
    rows = {row["variant"]: row for row in json.loads(done.stdout)["variants"]}
    assert all(row["compiles"] and row["largest_block"] >= 4096 for row in rows.values())
    assert any(name.startswith("vexp") for name in rows["builtin"]["instructions"])
    assert rows["exp_ln2"]["same_program_as"] == "builtin"
    assert rows["exp_ln2"]["published_gain"] == "published for the A3: +45% over builtin"


def test_compile_command_gives_each_forms_verdict_with_the_input_that_breaks_it():
    arguments = ["compile", "--target", "a3", "--ops", "sigmoid", "--dtypes", "fp16"]
    document = json.loads(cli(*arguments, "--format", "json").stdout)
    rows = {row["variant"]: row for row in document["variants"]}
    assert "the compiler's program on ideal instructions" in document["note"]
    assert (rows["builtin"]["precise"], rows["builtin"]["example"]) == (True, None)
    assert 0 < rows["builtin"]["error"] <= 1
    assert (rows["exp_ratio"]["precise"], rows["exp_ratio"]["error"]) == (False, None)
    assert rows["exp_ratio"]["example"] == {"input": "x=88.75", "result": "NaN", "expected": "1"}
    assert "NaN at x=88.75, expected 1" in cli(*arguments).stdout


def test_users_product_is_not_contracted_into_their_next_step(npu):
    program = a3.read_hivm(launches.compiled_product_and_sum(npu).kernel.decode())
    assert {"vmul", "vadd"} <= {name.split("_")[0] for name in program.instructions}


@pytest.mark.parametrize(
    ("op", "dtype", "tolerance", "most"),
    [("silu", "fp32", "default", 4), ("tanh", "fp32", "loose", 5), ("gelu", "bf16", "default", 14)],
)
def test_invented_form_is_shorter_than_any_that_was_written(op, dtype, tolerance, most):
    options = ["--target", "a3", "--ops", op, "--dtypes", dtype, "--format", "json"]
    done = cli("compile", *options, env={"AUTOSELECT_TOLERANCE": tolerance})
    precise = [row for row in json.loads(done.stdout)["variants"] if row["precise"]]
    shortest = min(precise, key=lambda row: len(row["instructions"]))
    arithmetic = [name for name in shortest["instructions"] if not name.startswith("vcast")]
    assert shortest["origin"] != "written" and len(arithmetic) <= most


def test_compile_command_fails_if_every_form_of_an_op_is_rejected(tmp_path):
    (module := tmp_path / "wrong_op.py").write_text(
        "import torch, triton\nfrom autoselect import Op\n"
        "gamma = Op('gamma', torch.lgamma)\n"
        "@gamma.variant\n@triton.jit\ndef doubled(x):\n    return x + x\n"
    )
    options = ["--ops", "gamma", "--dtypes", "fp16", "--import", module]
    done = cli("compile", "--target", "a3", *options, status=1)
    assert "every form of gamma in fp16 is rejected" in done.stderr
