import os

# Test workers share the cores, and spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Inductor would compile and load a test program for each instruction set, in every process.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
for name in [name for name in os.environ if name.startswith("AUTOSELECT_")]:
    del os.environ[name]

import gc
import getpass
import tempfile
from pathlib import Path

import hypothesis
import pytest

from autoselect import configure
from autoselect.backends import is_present
from autoselect.backends.cpu.compiler import Compiler
from autoselect.backends.targets import a3
from autoselect.catalogue import registry
from autoselect.core import errors
from autoselect.runtime.dispatcher import forget_all_plans, plan_holders
from autoselect.selection import race, resolution
from tests import scripted

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# A process that has interpreted can no longer compile, so test_interpreter.py starts another.
collect_ignore = [] if os.environ.get("TRITON_INTERPRET") == "1" else ["interpreted"]


def pytest_runtest_setup(item):
    for device in ("cuda", "npu"):
        if item.get_closest_marker(device) and not is_present(device):
            pytest.skip(f"no {device} device is present")
    if item.get_closest_marker("ascend_compiler") and not a3.is_installed():
        pytest.skip("the A3 compiler is not installed; `make test-ascend` runs this")


def pytest_collection_finish():
    gc.freeze()  # Dynamo collects garbage often, and would walk every imported module each time.


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all the workers of a run, and for the runs of pytest that they start."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    return Path(os.environ.setdefault("TESTS_SHARED_FOLDER", str(run)))


@pytest.fixture(scope="session", autouse=True)
def shared_kernels(shared_folder):
    """The C compiler takes most of the suite's time, so no kernel is compiled twice."""
    functions = Compiler.functions

    def through_the_shared_folder(compiler, bodies, cache_dir):
        functions(compiler, bodies, shared_folder)
        return functions(compiler, bodies, cache_dir)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Compiler, "functions", through_the_shared_folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory, shared_folder):
    """Each worker gets a device lock and a Triton cache of its own. They share Inductor's."""
    tempfile.tempdir = os.environ["TMPDIR"] = str(tmp_path_factory.mktemp("tmp"))
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
    (inductors := shared_folder / "inductor").mkdir(exist_ok=True)
    Path(tempfile.tempdir, f"torchinductor_{getpass.getuser()}").symlink_to(inductors)


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Every test starts cold, in this process and in those that it starts."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("AUTOSELECT_CACHE_DIR", str(folder))
    monkeypatch.setattr(errors, "_warned", set())
    monkeypatch.setattr(resolution, "_used", {})
    monkeypatch.setattr(registry, "_users", dict(registry._users))
    for holder in list(plan_holders):  # An earlier test may have put tuning off.
        if hasattr(holder, "_retry_at"):
            holder._retry_at = 0.0
    with configure(cache_dir=folder):
        forget_all_plans()
        yield folder


@pytest.fixture
def favour(monkeypatch):
    def script(*names):
        for clock in ("wall_clock", "device_clock"):
            monkeypatch.setattr(race, clock, scripted.clock(*names))

    return script


@pytest.fixture
def kernels_win(favour):
    """A scripted clock under which any candidate that passes the gate beats the incumbent."""
    favour()
