"""What Huawei's compiler is given: the launches' arguments, and the meanings of aliases."""

import pytest

from autoselect.tools.advice.files import Files
from autoselect.tools.advice.findings import Request
from autoselect.tools.advice.launches import Launch, Programs
from autoselect.tools.advice.trials import Trials
from tests.advice.kernels import LOAD, kernel

pytestmark = pytest.mark.ascend_compiler

OPS = """
import os
import triton.language as tl
from triton.language.extra import libdevice
try:
    import triton.language.extra.cann.extension as extension
except ImportError:
    extension = None

def find(name):
    return getattr(extension, name, None) or getattr(tl, name)

cut = find("extract_slice")
power = tl.math.exp2 if os.environ.get("EXACT") else libdevice.exp2
if os.environ.get("FAST"):
    ln = libdevice.fast_logf
else:
    ln = tl.log
"""


def run(folder, source):
    (folder / "k.py").write_text(source)
    [function] = Files().functions(folder / "k.py")
    trials = Trials(function, Request("float32", "default", {}, True, False))
    main, _ = trials.run()
    assert not trials.failures
    return trials, main


def test_alias_takes_the_meaning_that_this_release_has_and_is_listed_as_a_guess(tmp_path):
    (tmp_path / "ops.py").write_text(OPS)
    source = kernel(
        LOAD,
        "x = cann.tanh(power(x)) + ops.ln(x) + tl.extra.cann.libdevice.atan(x)",
        "y = cut(x, (0,), (512,), (1,)) + al.extract_slice(x, (512,), (512,), (1,))",
        "tl.store(O + tl.arange(0, 512), y)",
    )
    source += "import ops\nfrom ops import cut, power\n"
    source += "from triton.language.extra.cann import extension as al, libdevice as cann\n"
    trials, _ = run(tmp_path, source)
    assert trials.guesses == {
        "cut": "triton.language.extract_slice",
        "power": "triton.language.math.exp2",
        "ops.ln": "triton.language.log",
        "al": "triton.language",
        "cann": "triton.language.extra.ascend.libdevice",
    }


def test_arguments_hold_every_launch_that_compiles_to_them(tmp_path):
    source = kernel("tl.store(O + c * n, tl.load(X + c))")
    assert [t.arguments.launches for t in run(tmp_path, source)[1]] == [[Launch({})]]
    source += "k[(4,)](x, y, 224, 0)\nk[(len(x),)](x, y, 7, 0)\nk[(2,)](x, y, 1, 0)\n"
    _, (general, unit) = run(tmp_path, source)
    told = [(launch.stated["n"], launch.grid) for launch in general.arguments.launches]
    assert told == [(224, (4,)), (7, (Programs.BY_SHAPE,))]
    assert unit.arguments.constants == {"n": 1} and len(unit.arguments.launches) == 1
