import os

# Test workers share the cores, and spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Inductor would compile and load a test program for each instruction set, in every process.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# Inductor would also start a pool of workers, each of which imports torch.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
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
from autoselect.backends.targets import a3
from autoselect.catalogue import registry
from autoselect.core import errors
from autoselect.runtime.dispatcher import forget_all_plans, plan_holders
from autoselect.selection import race, resolution
from tests import scripted, shortcuts

# Tracing makes many objects and little garbage.
gc.set_threshold(50_000)
shortcuts.keep_freed_memory()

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


def pytest_collection_modifyitems(items):
    """The longest first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name != "test_interpreter.py")


def pytest_collection_finish():
    gc.freeze()  # Dynamo collects garbage often, and would walk every imported module each time.


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all the workers of a run, and for the runs of pytest that they start."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    return Path(os.environ.setdefault("TESTS_SHARED_FOLDER", str(run)))


@pytest.fixture(scope="session", autouse=True)
def shared_verdicts(shared_folder):
    with pytest.MonkeyPatch.context() as patch:
        shortcuts.share_kernels(patch, shared_folder)
        shortcuts.never_wait_for_the_disk(patch)
        yield shortcuts.SharedVerdicts(patch, shared_folder)


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory, shared_folder):
    """Each worker gets a device lock and a Triton cache of its own. They share Inductor's."""
    tempfile.tempdir = os.environ["TMPDIR"] = str(tmp_path_factory.mktemp("tmp"))
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
    (inductors := shared_folder / "inductor").mkdir(exist_ok=True)
    Path(tempfile.tempdir, f"torchinductor_{getpass.getuser()}").symlink_to(inductors)


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch, shared_verdicts):
    """Every test starts cold, in this process and in those that it starts."""
    shortcuts.never_time_guards(monkeypatch)
    shared_verdicts.is_on = True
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
def own_gates(cache_dir, shared_verdicts):
    """For a test of what running the gate does besides giving a verdict."""
    shared_verdicts.is_on = False


@pytest.fixture
def every_candidate():
    """Under tests/model, only a test that asks for this builds every candidate of a region."""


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
