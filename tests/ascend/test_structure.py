"""Integer forms, quotients and the shape of loops, as `advise` finds them on Huawei's compiler."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch

from autoselect.backends.targets.hivm.machine import Kernel
from autoselect.tools.advice import stated
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.examination import examine
from autoselect.tools.advice.files import Files
from autoselect.tools.advice.findings import Request
from autoselect.tools.advice.launches import Launch
from autoselect.tools.advice.merging import merged
from autoselect.tools.advice.patches import Patches
from autoselect.tools.advice.survey import Survey
from autoselect.tools.advice.trials import Trials
from tests.advice.kernels import FIRST, apply, kernel

pytestmark = pytest.mark.ascend_compiler

ROW = "r = {} * {width} + tl.arange(0, {width})"
COPY = "tl.store(O + r, tl.load(X + r) * 2)"


def request(*flags):
    return Request("float32", "default", stated.from_flags(["n=i32", *flags]), True, False, True)


@pytest.fixture(autouse=True)
def line_information(monkeypatch):
    """`examine` turns it on for the process."""
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "0")


@pytest.fixture
def advise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*lines, grid=None, flags=()):
        launch = f"def run(x, y, n):\n    k[{grid}](x, y, n, 224)\n" if grid else ""
        (tmp_path / "k.py").write_text(kernel(*lines) + launch)
        [function] = Files().functions(tmp_path / "k.py")
        advice = examine(function, request(*flags), True, Unread.NONE, None)
        assert advice.kernels[0].compiled, advice.kernels[0].reason
        return merged([advice], False, False).findings

    return run


def told(findings):
    return [(finding.kind, finding.line - FIRST) for finding in findings]


@pytest.mark.parametrize(
    ("width", "grid", "is_small"),
    [
        (64, "(16384,)", True),
        (64, "(x.shape[0],)", True),
        (64, "(48,)", False),
        (2048, "(16384,)", False),
    ],
)
def test_small_row_counts_only_for_each_of_many_programs(advise, width, grid, is_small):
    found = advise(ROW.format("tl.program_id(0)", width=width), COPY, grid=grid)
    assert ["64 elements (256 bytes)" in finding.message for finding in found] == [True] * is_small


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (["tl.store(O + i, tl.load(X + i) + 1)"], "one element at a time"),
        ([ROW.format("i", width=64), COPY], "each pass of this loop takes a small row"),
        ([ROW.format("i", width=2048), COPY], None),
        (["s = s * 3 + tl.load(X + i).to(tl.int32)", "tl.store(O + i, s)"], None),
        (["tl.store(X + i + 1, tl.load(X + i) + 1)"], None),
        (["at = O + tl.load(X + i).to(tl.int32)", "tl.store(at, tl.load(at) + 1)"], None),
        (["tl.store(O + i, tl.load(X))", "X = X + tl.load(X).to(tl.int32)"], None),
        (["tl.store(O + i * 1024 + c, tl.load(X + c, volatile=True))"], None),
        (["tl.store(O + i * 1024 + c, tl.load(X + c) * i)"], "loads the same 1,024 elements"),
        (["tl.store(X + i * 512 + c, tl.load(X + c) * i)"], None),
        (["if i > s:", "    tl.store(O + i * 1024 + c, tl.load(X + c) * i)"], None),
    ],
)
def test_loop_is_told_a_better_shape_only_if_that_keeps_its_result(advise, body, expected):
    found = advise("for i in range(n):", *(f"    {line}" for line in body))
    assert [expected in f.message and bool(f.sketch) for f in found] == [True] * bool(expected)


@pytest.mark.parametrize(
    ("grid", "is_wrong"), [("(40000,)", True), ("(16384,)", False), ("(n,)", False)]
)
def test_quotient_is_unsafe_if_the_launch_takes_it_past_24_bits(advise, grid, is_wrong):
    found = advise(
        "o = tl.program_id(0) * 1024 + c", "tl.store(O + o, o // s)", grid=grid, flags=["O=*i32"]
    )
    assert told(found) == [("unsafe", 1)] * is_wrong
    for finding in found:
        a, b, got, right = map(
            int, re.search(r"(\d+) // (\d+) gives (\d+), expected (\d+)", finding.message).groups()
        )
        assert finding.fails_check and a // b == right != got
        Path("k.py").write_text(kernel("tl.store(O + c, (n + c) // s)"))
        [trial], _ = Trials(Files().functions(Path("k.py"))[0], request("O=*i32")).run()
        out = torch.zeros(1024, dtype=torch.int32)
        Kernel(trial.compiled.hivm).launch((1, 1, 1), 0, out, a, b)
        assert out[0] == got


def test_quotient_behind_a_test_of_its_size_is_not_called_unsafe(advise):
    lines = "o = tl.program_id(0) * 1024 + c", "if tl.program_id(0) < 16384:"
    assert not advise(*lines, "    tl.store(O + o, o // s)", grid="(40000,)", flags=["O=*i32"])


@pytest.mark.parametrize(
    ("lines", "later"),
    [
        (["at = tl.load(X + c) // n", "m = c < n if s else None", "y = tl.load(O + at, m)"], "s=0"),
        (["y = tl.load(X + c) * 3", "y = y % n if s else y"], "n=None s=0"),
    ],
)
def test_patch_compiles_where_a_flag_makes_a_value_none(tmp_path, monkeypatch, lines, later):
    monkeypatch.chdir(tmp_path)
    source = kernel(*lines, "tl.store(O + c, y)").replace("n, s)", "n, s: tl.constexpr)")
    Path("k.py").write_text(source)

    def examined(*flags):
        function = Files().functions(Path("k.py"))[-1]
        return examine(function, request("X=*i64", "O=*i32", *flags), True, Unread.NONE, None)

    found = merged([examined("s=1")], False, False).findings
    apply(Patches(Survey([Path("k.py")])).whole(found), tmp_path)
    assert examined(*later.split()).kernels[0].compiled


SLOTS = [
    "place = tl.load(X + c)",
    "block = place // n",
    "within = place % n",
    "number = tl.load(s + block).to(tl.int64)",
    "tl.store(O + c, number * n + within)",
]
WIDE = ["X=*i64", "O=*i64", "s=*i32"]


def test_patch_takes_loaded_int64_and_a_gather_out_of_scalar_loops_once(advise, tmp_path):
    found = advise(*SLOTS, flags=WIDE)
    assert sorted(told(found)) == [("scalar", 2), ("scalar", 4), ("structure", 3)]
    apply(Patches(Survey([tmp_path / "k.py"])).whole(found), tmp_path)
    [function] = (f for f in Files().functions(tmp_path / "k.py") if f.definition.name == "k")
    again = examine(function, request(*WIDE), True, Unread.NONE, None)
    assert again.kernels[0].compiled and not again.findings


@pytest.mark.parametrize("largest", [2**24 - 2, 2**24 - 1, 2**25 - 801, 2**40])
def test_patched_remainder_is_right_as_compiled_on_both_sides_of_its_limit(
    advise, tmp_path, largest
):
    found = advise("tl.store(O + c, tl.load(X + c) % n)", flags=WIDE)
    apply(Patches(Survey([tmp_path / "k.py"])).whole(found), tmp_path)
    [trial], _ = Trials(Files().functions(tmp_path / "k.py")[-1], request(*WIDE)).run()
    values = torch.cat([largest - torch.arange(512), torch.arange(512) - largest])
    out = torch.zeros_like(values)
    Kernel(trial.compiled.hivm).launch((1, 1, 1), values, out, 224, out.int())
    assert torch.equal(out, torch.fmod(values, 224))


def test_no_patch_is_offered_for_a_launch_that_is_beyond_its_limit(advise):
    lines = "o = tl.program_id(0) * 1024 + c", "tl.store(O + o, o % s)"
    assert [bool(advise(*lines, grid=g)[0].picks) for g in ("(64,)", "(40000,)")] == [True, False]


def test_recorded_launches_rank_a_busy_kernels_finding_first(tmp_path):
    source = kernel("tl.store(O + c, c % n)")
    source += "@triton.jit\ndef busy(X, O):\n    " + ROW.format("tl.program_id(0)", width=64)
    (tmp_path / "k.py").write_text(f"{source}\n    {COPY}\n")
    functions = Files().functions(tmp_path / "k.py")

    def order(calls):
        launches = {"k": Launch({}, (1,), 1000), "busy": Launch({}, (4096,), calls)}
        recorded = {(functions[0].document.path, name): [each] for name, each in launches.items()}
        asked = dataclasses.replace(request(), recorded=recorded)
        parts = [examine(function, asked, True, Unread.NONE, None) for function in functions]
        return [finding.kernel for finding in merged(parts, False, True).findings]

    assert (order(1), order(1000)) == (["k", "busy"], ["busy", "k"])


def test_flat_index_is_told_first_and_its_loads_share_its_cause(advise):
    lines = [
        "row, column = c // n, c % n",
        "x = tl.load(X + row * s + column)",
        "tl.store(O + c, x)",
    ]
    first, *others = advise(*lines)
    assert "a flat index" in first.message and "Index by row and column" in first.message
    assert others and {finding.cause for finding in others} == {first.cause} != {None}


def test_load_that_follows_loaded_values_has_no_remedy_and_is_minor(advise):
    assert advise("tl.store(O + c, tl.load(X + tl.load(X + c).to(tl.int32)))") == []


def test_values_that_lie_apart_are_blamed_on_the_step_that_spread_them(advise):
    [apart] = advise(
        "y = tl.where(c < n, tl.load(X + c), 0.0)", "tl.store(O + c * 2, y, mask=c < n)"
    )
    assert f"because of a strided load or store on line {FIRST + 1}" in apart.message


def test_integer_that_only_multiplies_a_range_is_guessed_to_be_a_stride_of_1(advise):
    assert advise("tl.store(O + c * s, tl.where(c < n, tl.load(X + c), 0.0), mask=c < n)") == []


def test_loop_that_has_one_pass_or_follows_a_serial_one_is_left_alone(advise):
    shared = [
        "for i in range(n // tl.minimum(n, 65535)):",
        "    " + "tl.store(O + i * 1024 + c, tl.load(X + c) * i)",
    ]
    counted = ["last = 0", "for j in range(n):", "    last += tl.load(X + j).to(tl.int32)"]
    counted += ["for i in range(last):", "    tl.store(O + i, tl.load(X + i))"]
    assert advise(*shared) == advise(*counted) == []


def test_tile_of_a_flat_run_is_no_small_row(advise):
    lines = [
        "o = tl.program_id(0) * 64 + tl.arange(0, 64)",
        "tl.store(O + o, tl.load(X + o, o < n), o < n)",
    ]
    assert advise(*lines, grid="(triton.cdiv(x.numel(), 64),)") == []
    assert told(advise(*lines, grid="(16384,)"))[0][0] == "structure"


def test_last_stride_of_a_row_is_guessed_to_be_1_beside_a_matrix(advise):
    row = "x = tl.load(X + tl.program_id(0) * 4096 + tl.arange(0, 4096) * s)"
    assert advise(row, "tl.store(O + c, tl.sum(tl.reshape(x, (4, 1024)), 0))") == []
