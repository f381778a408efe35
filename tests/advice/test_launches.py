"""What the host code around a launch is read to state, and what it is not."""

import textwrap
from pathlib import Path

import pytest

from autoselect.tools.advice.arguments import Guess, complete
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.files import Files
from autoselect.tools.advice.findings import Request
from autoselect.tools.advice.launches import Launch, Programs
from autoselect.tools.advice.stated import Type
from autoselect.tools.advice.survey import Survey
from autoselect.tools.advice.trials import Trials
from autoselect.tools.advice.uses import typings
from tests.advice.kernels import IMPORTS

KERNEL = f"""{IMPORTS}import math, torch
@triton.jit
def k(X, a=None, B: tl.constexpr = 8):
    tl.store(X + tl.arange(0, B), a)
"""
SHAPE, CORES, UNKNOWN = Programs.BY_SHAPE, Programs.BY_CORES, Programs.UNKNOWN


def trials(source, **options):
    Path("k.py").write_text(source)
    request = Request("float32", "default", options.pop("given", {}), False, False, **options)
    return Trials(Files().functions(Path("k.py"))[0], request), request


def launches(code, launch="k[(1,)](x, a)"):
    body = textwrap.indent(f"{code}\n{launch}", "    ")
    source = f"{KERNEL}def run(x, y, c, count: int, eps: float, maybe: int = None):\n{body}\n"
    return trials(source)[0].launches()[0]


def told(found):
    """Of `a`: each value or pointer, the type of a number in brackets, or `?`."""
    return {
        str(each.stated["a"]) if "a" in each.stated else f"[{each.unvalued['a'] or '?'}]"
        for each in found
    }


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("a = torch.full((3,), 0, dtype=torch.long)", "*i64"),
        ("a = torch.arange(x.shape[0])", "*i64"),
        ("a = torch.empty(3)", "[?]"),
        ("a = torch.empty_like(x.half()).view(-1, 4).contiguous()", "*fp16"),
        ("a = x.int().new_empty(3).to(y.device)[1:]", "*i32"),
        ("a = x.float().to(y)", "[?]"),
        ("a = x.float().view(c)", "[?]"),
        ("a = x.float().view(torch.int32)", "*i32"),
        ("a = torch.empty_like(x.float(), **c)", "[?]"),
        ("assert c and y.dtype == torch.int64\na = y", "*i64"),
        ("assert c or y.dtype == torch.int64\na = y", "[?]"),
        ("if y.dtype != torch.int8:\n    raise ValueError\na = y", "*i8"),
        ("assert y.dtype == torch.int64\ny = f(y)\na = y", "[?]"),
        ("n = 100\na = min(triton.next_power_of_2(n), 512) + triton.cdiv(n, 8)", "141"),
        ("a = 4\na *= 2", "8"),
        ("a = 2 ** 2 ** 40", "[?]"),
        ("a = x.shape[-1] * y.size(0) + len(c) + x.numel() // x.stride(0)", "[i32]"),
        ("a = x.shape[-1] ** -0.5", "[fp32]"),
        ("a = x.shape[0] * c", "[?]"),
        ("a = count", "[i32]"),
        ("a = eps", "[fp32]"),
        ("a = maybe", "[?]"),
        ("a = c is None", "[i1]"),
        ("a = x > 0", "[?]"),
        ("a = x.stride(-1)", "[i32]"),
        ("a = x.contiguous().stride(-1)", "1"),
        ("a = x.contiguous().t().stride(-1)", "[i32]"),
        ("a = torch.empty_like(x).stride(-1)", "[i32]"),
        ("a = torch.empty((3, count)).stride(1)", "1"),
        ("a = torch.empty((3, count, 2)).stride(1)", "[i32]"),
        ("m, n = x.shape\nif x.stride(1) != 1:\n    x = x.contiguous()\na = x.stride(1)", "1"),
        ("x = x.contiguous()\nx.t_()\na = x.stride(-1)", "[i32]"),
        ("a = 1\nif c:\n    a = 2", "1 2"),
        ("a = 1 if c else 1.0", "1 1.0"),
        ("b = 2 if c else 3\na = b * (5 if c else 7)", "10 21"),
        ("b = 2 if c else 3\nc = y\na = b * (5 if c else 7)", "10 14 15 21"),
        ("a = 64\nif x.dtype == torch.float32:\n    a = 32", "[i32]"),
        ("a = 1\nwhile c:\n    a *= 2", "[?]"),
        ("a = 1\ntry:\n    a = 2\n    f()\nexcept OSError:\n    pass", "[?]"),
        ("a = 1\nf(a := 2)", "[?]"),
        ("a = 1\ndef f():\n    nonlocal a\n    a = 2\nf()", "[?]"),
        ("a = 0\n" + "".join(f"if c[{i}]:\n    a += {2**i}\n" for i in range(30)), "[i32]"),
    ],
)
def test_argument_is_known_only_as_far_as_every_path_shows(code, expected):
    assert told(launches(code)) == set(expected.split())


@pytest.mark.parametrize(
    ("code", "launch", "expected"),
    [
        ("more = {'a': 3}", "k[(1,)](x, **more)", "3"),
        ("more = dict(a=3)\nmore.update(c)", "k[(1,)](x, **more)", "[?]"),
        ("more = {'a': 3, **c}", "k[(1,)](x, **more)", "[?]"),
        ("both = (x, 3)", "k[(1,)](*both)", "3"),
        ("pass", "k[(1,)](*c, 3)", "[?]"),
        ("a = 3", "for i in c:\n    k[(1,)](x, a)\n    a = 4", "[?]"),
        ("a = 3", "def later():\n    k[(1,)](x, a)", "3"),
        ("a = 3", "later = lambda: k[(1,)](x, a)\na = 4", "[?]"),
        ("a = 3", "[k[(1,)](x, a) for a in c]", "[?]"),
    ],
)
def test_launch_may_spread_its_arguments_or_run_later(code, launch, expected):
    assert told(launches(code, launch)) == {expected}


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("N = 3\ndef run(x):\n    k[(1,)](x, N)", "3"),
        ("N = 3\nN += 1\ndef run(x):\n    k[(1,)](x, N)", "[?]"),
        ("N = 3\ndef f():\n    global N\n    N = 4\ndef run(x):\n    k[(1,)](x, N)", "[?]"),
        ("def twice(n):\n    return 2 * n\nk[(1,)](x, twice(3))", "6"),
        ("class A:\n    def f(self, x):\n        self.t = x.long()\n{use}", "*i64"),
        ("class A:\n    def f(self, x):\n        self.t = x.long()\n{use}\nA().t = 0", "[?]"),
        ("class A:\n    def f(self, x):\n        self.t = x.long()\n{use}\nA().t.data = 0", "[?]"),
        (
            "class A:\n    def f(self, x):\n        self.t = x.long()\n{use}\nsetattr(a, 't', 0)",
            "[?]",
        ),
        ("class A:\n    def f(self, x):\n        if x: self.t = x.long()\n{use}", "[?]"),
    ],
)
def test_global_or_attribute_counts_if_it_is_set_once(rest, expected):
    use = "    def run(self, x):\n        k[(1,)](x, self.t)"
    assert told(trials(KERNEL + rest.format(use=use))[0].launches()[0]) == {expected}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("grid = (4 * 8, c)", (32, UNKNOWN)),
        ("grid = (x.shape[0], math.ceil(y.numel() / 64))", (SHAPE, SHAPE)),
        ("grid = lambda meta: (triton.cdiv(4096, meta['B']),)", (64,)),
        ("def grid(meta):\n    n = len(x)\n    return (triton.cdiv(n, meta['C']), 2)", (SHAPE, 2)),
        ("grid = (max(1, min(x.shape[0], get_vectorcore_num())),)", (CORES,)),
        ("grid = (properties(x.device)['num_aicore'], y.multi_processor_count)", (CORES, CORES)),
        ("grid = (min(x.shape[0], 65535), y.num_scores)", (UNKNOWN, UNKNOWN)),
        ("n = x.shape[0]\nassert n <= 40\ngrid = (n,)", (UNKNOWN,)),
        ("grid = (triton.cdiv(x.shape[0], f(x)),)", (UNKNOWN,)),
    ],
)
def test_grid_is_a_number_or_says_what_it_follows(code, expected):
    assert [launch.grid for launch in launches(code, "k[grid](x, B=64)")] == [expected]


def test_heuristic_is_worked_out_from_the_launch():
    rule = "@triton.heuristics({'B': lambda args: 4 if args['a'] is None else 16})\n@triton.jit"
    source = KERNEL.replace("@triton.jit", rule) + "k[(1,)](x, None)\nk[(1,)](x, 0.5)"
    assert [launch.stated["B"] for launch in trials(source)[0].launches()[0]] == [4, 16]


def arguments(source, **options):
    compiler, _ = trials(source, **options)
    [[launch]] = compiler.launches()
    return complete(compiler.usage, launch.stated, Guess(64, "float32"), launch.unvalued)


@pytest.mark.parametrize(
    ("decorator", "value", "shown"),
    [
        ("", "1", "1"),
        ("", "True", "i1"),
        ("", "1.0", "fp32"),
        ("(do_not_specialize=['a'])", "1", "i32"),
        ("(do_not_specialize=[1])", "1", "i32"),
    ],
)
def test_integer_1_is_compiled_in_unless_the_kernel_forbids_it(decorator, value, shown):
    found = arguments(KERNEL.replace(".jit", f".jit{decorator}") + f"k[(1,)](x, {value})")
    assert found.shown({"a"}) == {"a": shown} and "a" not in found.guessed


def test_default_is_only_a_guess_for_what_the_launch_gives():
    assert "B" not in arguments(f"{KERNEL}k[(1,)](x, 2)").guessed
    found = arguments(f"{KERNEL}k[(1,)](x, 2, B=f())")
    assert found.constants["B"] == 8 and "B" in found.guessed


def test_comment_or_customary_name_improves_a_guess_but_states_nothing():
    header = "def k(\n    rows,  # [n], int16\n    positions, out,\n):"
    body = "tl.store(out, tl.load(rows) + tl.load(positions))"
    found = arguments(f"{IMPORTS}@triton.jit\n{header}\n    {body}")
    assert found.shown(found.guessed) == {"rows": "*i16", "positions": "*i64", "out": "*fp32"}


def guesses(compiler, request):
    cases = typings(compiler.kernel, compiler.usage, request, Unread.NONE)
    return [{name: typed.dtype for name, typed in case.items() if typed.guess} for case in cases]


def test_size_of_a_tensor_is_no_guess_at_a_type():
    assert guesses(*trials(f"{KERNEL}k[(1,)](x, x.shape[0])")) == [{"X": "float32"}]
    assert guesses(*trials(f"{KERNEL}k[(1,)](x, n)")) == [{"X": "float32", "a": "int32"}]


def test_recorded_launches_replace_the_sources_and_the_busiest_comes_first():
    tuned = "@triton.autotune([triton.Config({'B': b}) for b in (2, 4)], [])\n@triton.jit"
    source = KERNEL.replace("@triton.jit", tuned) + "k[(1,)](x, n)"
    made = [
        Launch({"X": Type("*fp16"), "a": a, "B": 32}, (programs,), calls)
        for a, programs, calls in [(5, 100, 1), (6, 20, 20), (7, 1, 200)]
    ]
    recorded = {(str(Path("k.py").resolve()), "k"): made}
    compiler, request = trials(source, recorded=recorded, given={"X": Type("*bf16")})
    [found] = compiler.launches()
    assert [each.stated for each in found] == [
        {"X": Type("*bf16"), "a": a, "B": 32} for a in (6, 7, 5)
    ]
    # A patch must suit the launch in the source as well.
    assert guesses(compiler, request) == [{}] * 4


@pytest.mark.parametrize("use", ["from k import k as f\nf", "import k as m\nm.k"])
def test_launch_in_another_named_file_is_read(use):
    Path("k.py").write_text(KERNEL)
    Path("use.py").write_text(f"{use}[(9,)](x.long(), 224)")
    [task] = Survey([Path()]).tasks()
    [call] = task.calls_elsewhere
    assert call.launches == [Launch({"X": Type("*i64"), "a": 224}, (9,))]
    assert task.unread is Unread.NONE
