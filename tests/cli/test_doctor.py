import base64
import hashlib
import json
from importlib import metadata

import pytest

from autoselect.backends.targets import a3
from autoselect.tools.doctor import installation
from tests.processes import ROOT, cli


def install(folder, name, version, files=None, entry_points=""):
    """Lays a package out as pip would."""
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)
    record = ""
    for path, text in (files or {}).items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
        checksum = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=")
        record += f"{path},sha256={checksum.decode()},{len(text)}\n"
    (info / "RECORD").write_text(record)


@pytest.mark.slow
def test_selftest_passes_here_and_writes_a_file_for_a_bug_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "No problems found" in cli("doctor", "--selftest").stdout
    record = json.loads((tmp_path / "autoselect-selftest.json").read_text())
    checks = record["findings"]["selftest"]["checks"]
    assert len(checks) >= 10 and all(check["passed"] for check in checks)
    assert {"fuses_regions", "trains_through_regions"} <= {check["check"] for check in checks}
    assert {"python", "torch", "platform"} <= set(record["facts"])
    assert record["facts"]["cache"] == "cache, 0 decisions"


@pytest.mark.slow
def test_torch_npu_without_cann_is_explained_though_it_breaks_import_torch(tmp_path):
    broken = {
        "torch_npu/__init__.py": "raise ImportError('libhccl.so: cannot open shared object file')"
    }
    install(
        tmp_path,
        "torch_npu",
        "2.7.1",
        broken,
        "[torch.backends]\ntorch_npu = torch_npu:_autoload\n",
    )
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    assert "torch_npu" in cli("warm", status=1, env=env).stderr
    stdout = cli("doctor", status=1, env=env).stdout
    assert "installed without CANN" in stdout and "set_env.sh" in stdout


def test_triton_overwriting_triton_ascend_is_recognised(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    install(tmp_path, "triton_ascend", "3.2.0", {"triton/__init__.py": "ascend = True"})
    found = {"torch": "2.7.1", "triton-ascend": "3.2.0", "pybind11": "3", "triton": "3.9.0"}
    assert installation.package_problems(found) == []
    (tmp_path / "triton" / "__init__.py").write_text("stock = True")
    [problem] = installation.package_problems(found)
    assert problem.fix.startswith("pip install --force-reinstall --no-deps triton-ascend==3.2.0")


def ascend_problems(monkeypatch, cann, torch, torch_npu, triton_ascend):
    monkeypatch.setattr(installation, "_files_are_intact", lambda package: True)
    found = {"torch": torch, "torch-npu": torch_npu, "triton-ascend": triton_ascend}
    found["pybind11"] = "3"
    problems = installation.package_problems(found) + installation.cann_problems(found, cann)
    return [problem.fix for problem in problems]


@pytest.mark.parametrize(
    "stack",
    [
        ("8.5.0", "2.7.1+cpu", "2.7.1.post2", "3.2.0"),
        ("8.5.1", "2.9.0+cpu", "2.9.0", "3.2.0"),
        ("9.0.0", "2.10.0", "2.10.0", "3.2.1"),
        ("9.1.0", "2.10.0+cpu", "2.10.0.post4", "3.2.2"),
        ("9.0.1", "2.10.0", "2.10.0.post2", "3.2.1"),
        ("9.2.1", "2.13.0+cpu", "2.13.0.post1+dev20261216", "3.6.0+dev20261215"),
        ("9.3.0", "2.10.0", "2.10.0.post4", "3.2.2"),
        ("10.0.0", "2.15.0", "2.15.0", "3.6.0"),
    ],
    ids=" ".join,
)
def test_stacks_that_a3_users_run_and_newer_ones_have_no_problem(stack, monkeypatch):
    assert ascend_problems(monkeypatch, *stack) == []


@pytest.mark.parametrize(
    ("stack", "fix"),
    [
        (("9.0.0", "2.13.0", "2.10.0", "3.2.1"), "pip install torch==2.10.0"),
        (("9.0.0", "2.10.0", "2.10.0", "3.2.0"), "install CANN 8.5, or triton-ascend 3.2.1"),
        (("9.2.1", "2.13.0", "2.13.0.post1", "3.2.2"), "install CANN 9.1, or triton-ascend 3.6.0"),
        (("8.5.0", "2.7.1", "2.7.1", "3.2.0"), "install CANN 8.3, or torch-npu 2.7.1.post2"),
        (("8.3.RC1", "2.7.1", "2.7.1", "3.2.0"), "install CANN 8.5, or triton-ascend for CANN 8.3"),
    ],
)
def test_mismatched_version_is_named_with_the_one_that_fits(stack, fix, monkeypatch):
    assert ascend_problems(monkeypatch, *stack) == [fix]


def test_npu_extra_installs_nothing_that_must_match_cann():
    extra = [r for r in metadata.requires("autoselect") if r.endswith('extra == "npu"')]
    assert extra == ['pybind11; extra == "npu"']


def test_missing_compiler_and_bad_setting_are_problems_with_fixes():
    stdout = cli("doctor", status=1, env={"CC": "no-such-cc", "AUTOSELECT_MODE": "fast"}).stdout
    assert "fix: Install gcc or clang" in stdout and "AUTOSELECT_MODE: unknown mode" in stdout


@pytest.mark.skipif(a3.is_installed(), reason="the A3 compiler is installed")
def test_compile_for_a3_without_the_toolchain_gives_the_install_line():
    assert (
        "pip install triton-ascend==3.2.0 ascendnpu-ir"
        in cli("compile", "--target", "a3", status=2).stderr
    )


def test_ascend950_bound_is_the_sum_of_published_rates_and_names_what_is_missing():
    done = cli(
        "compile",
        "--target",
        "ascend950",
        "--ops",
        "log2,sigmoid",
        "--dtypes",
        "fp32",
        "--format",
        "json",
    )
    rows = {(row["op"], row["variant"]): row for row in json.loads(done.stdout)["variants"]}
    assert rows["log2", "log_log2e"]["cycles_per_element_at_least"] == 1 / 16 + 1 / 64
    assert rows["log2", "log_log2e"]["not_in_table"] == []
    assert rows["sigmoid", "reciprocal"]["not_in_table"] == ["div fp32", "exp fp32"]
    assert "exp fp32" in rows["sigmoid", "reciprocal"]["native"]
    assert rows["sigmoid", "builtin"]["not_native"] == ["sigmoid fp32"]
