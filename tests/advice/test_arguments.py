from pathlib import Path

from autoselect.tools.advice import branches, stated
from autoselect.tools.advice.arguments import Guess, complete
from autoselect.tools.advice.files import Files
from autoselect.tools.advice.findings import Request
from autoselect.tools.advice.trials import Trials
from autoselect.tools.advice.usage import Usage
from tests.advice.kernels import IMPORTS

SOURCE = f"""{IMPORTS}
CONFIGS = [triton.Config({{"BLOCK": b, "ROWS": 2}}, w) for b in [128, 256] for w in [4, 8]]


@triton.jit
def put(where, value):
    tl.store(where, value)


@triton.autotune(configs=CONFIGS, key=["n"])
@triton.jit
def k(a, table, out, gap, n: tl.int64, eps, stride_a, BLOCK: tl.constexpr, ROWS: tl.constexpr,
      WIDTH: tl.constexpr, KEEP: tl.constexpr, MODE: tl.constexpr, DEPTH: tl.constexpr = 3):
    c = tl.arange(0, BLOCK) + tl.arange(0, WIDTH)
    row = tl.load(table + gap * 2)
    x = tl.load(gap + a + row * n + c * stride_a)
    if KEEP:
        x += eps
    elif MODE == "twice":
        x *= 2
    put(out + c, x)


def launch(a, table, depth):
    out = torch.empty(8, dtype=torch.float16)
    k[(1,)](a, table, out, 2**40, 8, 1e-6, a.stride(0), DEPTH=depth, multibuffer=False)
"""


def read():
    Path("k.py").write_text(SOURCE)
    return Files().functions(Path("k.py"))[1]


def test_each_source_of_arguments_is_read_and_the_rest_are_marked_as_guesses():
    kernel = read()
    configurations = stated.from_autotune(kernel)
    assert configurations == [{"BLOCK": 128, "ROWS": 2}, {"BLOCK": 256, "ROWS": 2}]
    request = Request("bfloat16", "default", stated.from_flags(["KEEP=false"]), False, False)
    [launch], _ = Trials(kernel, request).launches()
    guess = Guess(64, "bfloat16", {"MODE": "twice"})
    arguments = complete(Usage(kernel), launch.stated, guess, launch.unvalued)
    assert arguments.shown(arguments.guessed) == {
        **{"a": "*bf16", "table": "*i32", "stride_a": "1", "WIDTH": "64", "MODE": "twice"},
        "DEPTH": "3",
    }
    assert arguments.shown(set(Usage(kernel).parameters) - arguments.guessed) == {
        **{"out": "*fp16", "gap": "i64", "n": "i64", "eps": "fp32"},
        **{"BLOCK": "128", "ROWS": "2", "KEEP": "False"},
    }
    assert not arguments.multibuffer


def test_flags_are_set_so_as_to_reach_every_branch():
    kernel = read()
    cases = branches.cases(kernel.definition, Usage(kernel), {})
    assert sorted(case["KEEP"] for case in cases) == [False, True]
    assert branches.cases(kernel.definition, Usage(kernel), {"KEEP": True}) == [{"MODE": "twice"}]


def test_vector_beside_a_matrix_has_a_unit_stride_and_a_table_of_addresses_is_int64():
    source = f"""{IMPORTS}
@triton.jit
def follow(where):
    return tl.cast(tl.load(where), tl.pointer_type(tl.float32))

@triton.jit
def k(bias, out_ptrs, ids, stride_bias, stride_row):
    c = tl.arange(0, 64)
    at = bias + c * stride_bias
    rows = follow(out_ptrs + tl.load(ids)) + c * stride_row
    tl.store(rows[:, None] + c[None, :], tl.load(at)[None, :])
"""
    Path("k.py").write_text(source)
    arguments = complete(Usage(Files().functions(Path("k.py"))[1]), {}, Guess(64, "float32"))
    assert arguments.shown(arguments.guessed - {"bias"}) == {
        **{"out_ptrs": "*i64", "ids": "*i32", "stride_bias": "1", "stride_row": "i32"}
    }
