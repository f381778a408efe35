"""`autoselect run` on whole programs, which know nothing of us."""

import json
import re
import textwrap
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests import commands, processes
from tests.libraries import HEADER, KERNELS

# Only so that no test depends on a race. A user's site may have such a file too, and it still runs.
SCRIPTED_CLOCK = """
import importlib.abc, importlib.machinery, sys

class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name == "autoselect.runtime.dispatcher":
            from tests import scripted, shortcuts
            from autoselect.kernel import devices
            scripted.install()
            shortcuts.in_a_child()
            devices.Interpreter.untimed = None

sys.meta_path.append(finder := Finder())
sys.meta_path.insert(0, sys.meta_path.pop())
"""
MODEL = """
import os, sys, torch
import torch.nn.functional as F

class Gated(torch.nn.Linear):
    def forward(self, x):
        return F.silu(super().forward(x)) * x

def train(steps, wrap=lambda model: model):
    torch.manual_seed(0)
    model = Gated(16, 16)
    wrapped, optimiser = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimiser.zero_grad()
        wrapped(torch.randn(2048, 16)).square().mean().backward()
        optimiser.step()
    return model
"""


@pytest.fixture(autouse=True)
def site(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(SCRIPTED_CLOCK)


def write(code, head=MODEL, name="program.py"):
    Path(name).write_text(head + textwrap.dedent(code))


def python(*words, status=0, **variables):
    path = f"{processes.ROOT}:{Path.cwd() / 'site'}"
    return processes.run(words, status, env={"PYTHONPATH": path, **variables})


def run(*words, **options):
    return python("-m", "autoselect", "run", *words, **options)


def calls_in(report):
    seen = json.loads(Path(report).read_text())
    return {region["subject"]: region["calls"] for region in seen["regions"]}, seen["processes"]


def test_training_script_gives_the_same_results_and_a_true_summary():
    write("torch.save(train(5), sys.argv[1]); print('trained'); sys.exit(3)")
    plain, ours = python("program.py", "a.pt", status=3), run("program.py", "b.pt", status=3)
    assert ours.stdout == plain.stdout and b"autoselect" not in Path("b.pt").read_bytes()
    with torch.serialization.safe_globals(
        [(type("Gated", (torch.nn.Linear,), {}), "__main__.Gated")]
    ):
        assert_close(*(torch.load(name).state_dict() for name in ("a.pt", "b.pt")))
    assert "autoselect: accelerated 1 place in 5 calls" in ours.stderr
    # The scripted clock gives torch 8 ms a call, and a kernel 4.
    assert re.search(r"SwiGLU +Gated +5 .* 20 ms over torch\n.* program.py:7", ours.stderr)
    assert "did not pay for themselves" in ours.stderr


@pytest.mark.slow
def test_children_are_counted_even_if_they_are_killed():
    write("""
    def work():
        train(2)
        os.kill(os.getpid(), 9)

    if __name__ == "__main__":
        for method in ("fork", "spawn"):
            child = torch.multiprocessing.get_context(method).Process(target=work)
            child.start(), child.join()
        train(1)
    """)
    assert "wrote r.json" in run("-o", "r.json", "program.py").stderr
    assert calls_in("r.json") == ({"SwiGLU": 5}, 3)


@pytest.mark.slow
@pytest.mark.parametrize("is_outside", [True, False])
def test_every_rank_under_torchrun_is_selected(is_outside):
    write("""
    torch.distributed.init_process_group("gloo")
    train(3, torch.nn.parallel.DistributedDataParallel)
    torch.distributed.destroy_process_group()
    """)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    launcher += ["--local-addr", "127.0.0.1"]
    if is_outside:
        run("-o", "r.json", *launcher, "program.py")
        assert calls_in("r.json") == ({"SwiGLU": 6}, 2)
    else:
        python(*launcher, "-m", "autoselect", "run", "-o", "r.json", "program.py")
        assert calls_in("r.json") == calls_in("r.rank1.json") == ({"SwiGLU": 3}, 1)


@pytest.mark.slow
def test_kernels_of_the_named_packages_are_selected_inside_a_module_too():
    write(KERNELS, HEADER, "library.py")
    write("""
    os.environ["TRITON_INTERPRET"] = "1"
    import library

    class Launching(torch.nn.Linear):
        def forward(self, x):
            library.power[(1,)](x, N=16)
            return super().forward(x)

    library.power[(1,)](x := torch.full((2048, 16), 2.0), N=16)
    Launching(16, 16)(x)
    assert torch.allclose(x, torch.tensor(2.0))
    """)
    done = run("--packages", "library,libary", "-o", "r.json", "program.py")
    assert calls_in("r.json") == ({"power": 2}, 1)
    assert re.findall(r"no Triton kernel of (\w+)", done.stderr) == ["libary"]


def test_command_on_the_path_runs_and_one_without_modules_is_told_so(tmp_path):
    write("import sys; print(sys.argv[1:])", "#!/usr/bin/env python\n", "site/tool")
    Path("site/tool").chmod(0o755)
    done = run("tool", "-o", "x", PATH=tmp_path / "site")
    assert done.stdout == "['-o', 'x']\n" and "nothing was selected" in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--tolerance", "lose"], "did you mean 'loose'"),
        (["--compiler", "inducter"], "did you mean 'inductor'"),
        (["--capture", "block"], "did you mean 'blocks'"),
        (["--packages", "vllm-ascend"], "as vllm_ascend is"),
        (["-o", "program.py"], "must end in"),
        (["-o", "notes.md"], "not a report"),
        (["-o", "absent/r.html"], "its folder is missing"),
        (["-o", "r.json", "--record", "r.json"], "the same file"),
        (["--dynamic", "--record", "r.json"], "--dynamic has no effect"),
        (["python"], "leave that word out"),
    ],
)
def test_bad_option_is_refused_before_the_program_runs(words, cause):
    write("open('ran', 'w')", head="")
    Path("notes.md").write_text("mine")
    assert cause in commands.cli("run", *words, "program.py", status=2).stderr
    assert not Path("ran").exists() and Path("notes.md").read_text() == "mine"


@pytest.mark.slow
def test_script_beside_the_program_is_not_run_for_having_a_standard_name():
    write("print('mine')", "", "profile.py")
    write("print('mine too')", "", "sympy.py")
    write(
        "import sys; sys.path.insert(0, '..')\n"
        "Gated(16, 16)(torch.randn(2048, 16)); print('called'); import profile"
    )
    done = run("program.py")
    assert done.stdout == "called\nmine\n" and "accelerated 1 place" in done.stderr


def test_mode_off_gives_only_the_time():
    write("print('ran')", head="")
    told = run("program.py", AUTOSELECT_MODE="off").stderr
    assert re.fullmatch(r"autoselect: the mode is off. The run took .*s\n", told)
