"""`advise` with no compiler. tests/ascend/test_advise.py has it with one."""

import ast
import importlib.util
import json
import runpy
import shutil
import textwrap
from pathlib import Path

import pytest

from autoselect.backends.targets import a3
from autoselect.core.errors import InputError
from autoselect.tools.advice import wording
from autoselect.tools.advice.findings import Advice, Finding, KernelReport
from autoselect.tools.advice.patches import Patches
from autoselect.tools.advice.survey import Survey
from tests import commands
from tests.advice.kernels import FIRST, IMPORTS, LOAD, advise, apply, diff, kernel, report
from tests.processes import cli

RATIO = "tl.store(O + c, tl.exp(x) / (1 + tl.exp(x)))"
SOFTPLUS = ("x = tl.load(X + c)", "tl.store(O + c, tl.log(1 + tl.exp(x)))")


def test_all_lists_safe_and_unsafe_forms_with_inputs_profiles_and_published_gains():
    lines = ["x, y = tl.load(X + c), tl.load(O + c)", "a = tl.where(x < y, x, y)"]
    Path("k.py").write_text(kernel(*lines, "b = tl.exp2(x.to(tl.float32))"))
    text = advise("k.py", "--dtype", "fp16", "--all").stdout
    assert f"k.py:{FIRST + 1}: minimum (fp16, assumed)" in text
    assert (
        "unsafe  builtin: tl.minimum(x, y); published gain +57%; "
        "1 at x=1, y=NaN, expected NaN; needs the loose" in text
    )
    assert "safe    exp_ln2: tl.exp(x * 0.6931471805599453); published gain +45%" in text
    assert "exp_ln2" not in advise("k.py", "--dtype", "fp16").stdout


def test_form_that_needs_a_promise_is_advice_until_the_line_makes_it():
    line = "tl.store(O + c, tl.where(x < y, x, y))"
    loads = "x, y = tl.load(X + c).to(tl.float16), tl.load(O + c).to(tl.float16)"
    Path("k.py").write_text(kernel(loads, line))
    [finding] = report("k.py")["findings"]
    assert (finding["condition"], finding["patch"]) == ("no-nan", None)
    assert "only if no NaN comes here" in finding["message"] and "tl.minimum(" in finding["after"]
    assert not advise("k.py", "--diff").stdout
    Path("k.py").write_text(kernel(loads, f"{line}  # Autoselect: no_nan"))
    assert "+    tl.store(O + c, tl.minimum(" in diff("k.py").decode()
    Path("k.py").write_text(kernel(loads, f"{line}  # autoselect: no-nans"))
    assert f"line {FIRST + 1}: `no-nans` is none of keep, no-nan" in advise("k.py").stderr


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_diff_applies_keeps_layout_and_holds_only_what_has_earned_it(tmp_path, newline, encoding):
    path = tmp_path / "my kernel.py"
    lines = [
        *(LOAD, "a = tl.exp2(x) + x * tl.sigmoid(x)", "b = 1 + (tl.exp(x) / (1 + tl.exp(x)))"),
        "d = x / tl.sqrt(b)[None]   # Déjà vu: this stays.",
        "e = tl.log(1 + tl.exp(x))",
    ]
    path.write_bytes(kernel(*lines).rstrip().replace("\n", newline).encode(encoding))
    before = path.read_bytes().splitlines(keepends=True)
    apply(diff(path.name), tmp_path)
    after = path.read_bytes().splitlines(keepends=True)
    assert len([line for line in before if line not in after]) == 3
    assert [line.decode().strip() for line in after if line not in before] == [
        "b = 1 + (tl.sigmoid(x))",
        "d = x * (1.0 / (tl.sqrt(b)[None]))   # Déjà vu: this stays.",
        "e = tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x)))",
    ]
    assert not report(path.name)["findings"]


def test_mend_of_an_assumed_dtype_leaves_float64_alone():
    Path("k.py").write_text(kernel(*SOFTPLUS))
    added = [line for line in diff("k.py").decode().splitlines() if line[0] == "+"]
    widening = [line for line in added if "float32" in line]
    assert widening == ["+    wide0 = x0 * tl.full((), 1, tl.float32)  # At least float32."]


def test_change_that_comes_after_the_overflow_is_no_mend():
    Path("k.py").write_text(kernel("e = tl.exp(tl.load(X + c))", "tl.store(O + c, tl.log(1 + e))"))
    [finding] = report("k.py")["findings"]
    assert (finding["kind"], finding["patch"]) == ("unsafe", None)
    Path("k.py").write_text(kernel(*SOFTPLUS))
    assert "+    tl.store(O + c, softplus_without_overflow(x))" in diff("k.py").decode()


@pytest.mark.parametrize(
    ("start", "end"),
    [("try:", "except ImportError:\n    pass"), ("if 1:", ""), ("def make():", "")],
)
def test_new_helper_comes_after_the_imports_that_it_needs(tmp_path, start, end):
    source = kernel(*SOFTPLUS).replace("raise SystemExit", "")
    Path("k.py").write_text(f"{start}\n{textwrap.indent(source, '    ')}{end}\n")
    apply(diff("k.py"), tmp_path)
    assert "softplus_without_overflow" in runpy.run_path("k.py")
    assert Path("k.py").read_text().startswith(start) == (start != "def make():")


def test_patch_applies_to_files_outside_the_folder_whatever_their_encoding(tmp_path, monkeypatch):
    paths = [tmp_path / "a" / "中文.py", tmp_path / "b" / "中文.py"]
    for path in paths:
        path.parent.mkdir()
        path.write_text(f"# coding: gbk\n{kernel(LOAD, RATIO + '  # 门')}", encoding="gbk")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    apply(diff(*paths), tmp_path)
    assert all("sigmoid_clamped_ratio(x))  # 门" in path.read_text("gbk") for path in paths)


def test_helper_is_followed_across_files_and_told_once_under_its_own(tmp_path):
    (tmp_path / "lib" / "ops").mkdir(parents=True)
    helper = "@triton.jit\ndef gate(v):\n    return tl.exp(v) / (1 + tl.exp(v))\n"
    Path("lib/maths.py").write_text(IMPORTS + helper)
    imports = {"a": "from ..maths import gate", "b": "from lib import maths\ngate = maths.gate"}
    for name, line in imports.items():
        Path(f"lib/ops/{name}.py").write_text(f"{line}\n{kernel(LOAD, 'tl.store(O + c, gate(x))')}")
    for path in ("lib", "lib/ops/a.py", "lib/ops/b.py"):
        found = [(f["kind"], f["file"], f["line"]) for f in report(path)["findings"]]
        assert found == [("unsafe", "lib/maths.py", 5)]
    assert [each["file"] for each in report("lib")["kernels"]] == ["lib/ops/a.py", "lib/ops/b.py"]
    assert not diff("lib"), "an alias may have any caller"
    direct = kernel(LOAD, "tl.store(O + c, maths.gate(x))")
    Path("lib/ops/b.py").write_text(f"from lib import maths\n{direct}")
    assert "+++ b/lib/maths.py" in diff("lib").decode()
    assert not diff("lib/ops"), "it may have callers that were not seen"


def test_bad_file_loses_nothing():
    Path("k.py").write_text(kernel(LOAD, RATIO))
    Path("notes.py").write_bytes(b"\xff not a kernel")
    assert "1 unsafe" in advise(".").stdout
    Path("broken.py").write_text(f"{IMPORTS}@triton.jit\ndef (\n")
    found = report(".", "absent.py", "--check", status=2)
    assert [finding["line"] for finding in found["findings"]] == [FIRST + 1]
    assert found["errors"][0] == "absent.py: No such file or directory"
    assert found["errors"][1].startswith("broken.py, line 4: not Python source")
    Path("k.py").write_text(kernel(LOAD, "tl.store(O + c, x)"))
    assert "Findings: none" in advise("k.py").stdout


@pytest.mark.parametrize(("line", "kinds"), [(RATIO, ["unsafe"]), ("tl.store(O + c, x)", [])])
def test_check_without_the_compiler_names_the_install_line_and_still_gives_findings(line, kinds):
    Path("k.py").write_text(kernel(LOAD, line))
    done = commands.cli("advise", "k.py", "--check", "--format", "json", status=2)
    assert [finding["kind"] for finding in json.loads(done.stdout)["findings"]] == kinds
    assert "pip install triton-ascend" in done.stderr
    assert (f"--check failed: k.py:{FIRST + 1}: unsafe" in done.stderr) == bool(kinds)


@pytest.mark.parametrize(
    ("source", "told"), [(kernel(LOAD), "none compiled"), ("", "no Triton kernel was found")]
)
def test_every_output_says_when_nothing_compiled(source, told):
    Path("k.py").write_text(source)
    assert told in advise("k.py").stdout and told in advise("k.py", "--diff").stderr
    assert told in report("k.py")["summary"] and told in advise("k.py", "--format", "json").stderr


def test_check_fails_when_there_is_no_kernel(monkeypatch):
    monkeypatch.setattr(a3, "is_installed", lambda: True)
    assert "--check failed: no kernel was found" in advise(".", "--check", status=1).stderr


def test_guesses_under_a_finding_are_listed_without_the_compiler():
    Path("k.py").write_text(kernel(*SOFTPLUS))
    assert "k was not compiled\n  guessed: O=*fp32, X=*fp32\n" in advise("k.py").stdout
    assert "guessed:" not in advise("k.py", "--dtype", "fp32").stdout


def test_kernel_with_no_finding_shows_its_guesses_and_a_sketch_follows_its_line():
    Path("k.py").write_text(kernel(LOAD))
    file, patches = str(Path("k.py").resolve()), Patches(Survey([Path("k.py")]))
    sketch = "for row in range(n):\n    pass"
    advice = Advice(
        [KernelReport(file, "quiet", 1, True, None, {"X": "*fp32"})],
        [Finding("structure", file, FIRST, "too small", kernel="k", sketch=sketch)],
    )
    text = wording.as_text(advice, patches, True, False)
    assert "k.py:1: quiet compiled\n  guessed: X=*fp32\n" in text
    assert text.index(LOAD) < text.index("    for row in range(n):\n        pass\n")
    [finding] = json.loads(wording.as_json(advice, patches, True, False))["findings"]
    assert finding["sketch"] == sketch


@pytest.mark.parametrize(
    ("flag", "cause"), [("n", "write NAME=VALUE"), ("X=*fp61", "such as 128"), ("nn=3", "mean 'n'")]
)
def test_bad_arg_is_named(flag, cause):
    Path("k.py").write_text(kernel(LOAD))
    with pytest.raises(InputError, match=cause):
        advise("k.py", "--arg", flag)


def test_type_of_a_pointer_reaches_the_warning():
    Path("k.py").write_text(kernel("x = tl.load(X + c)", RATIO))
    [finding] = report("k.py", "--arg", "X=*fp16")["findings"]
    assert "NaN at x=11.25, expected 1" in finding["message"]


@pytest.mark.slow
def test_liger_is_advised_as_a_folder_and_still_parses_when_patched(tmp_path):
    spec = importlib.util.find_spec("liger_kernel")
    if spec is None or importlib.util.find_spec("ascendnpuir"):
        pytest.skip("it needs liger-kernel, and no A3 compiler")
    package = Path(spec.submodule_search_locations[0]) / "ops/backends/_ascend/ops"
    shutil.copytree(package, "ops", ignore=shutil.ignore_patterns("__pycache__"))
    done = cli("advise", "ops", "--diff", "--dtype", "bf16")
    assert "examined 20 of" in done.stderr
    apply(done.stdout.encode(), tmp_path)
    files = [path.relative_to("ops") for path in Path("ops").rglob("*.py")]
    patched = [f for f in files if Path("ops", f).read_bytes() != (package / f).read_bytes()]
    assert patched and all(ast.parse(Path("ops", file).read_text()).body for file in patched)
