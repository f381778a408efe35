"""The plugin, under a stand-in for what vLLM does around it.

That follows vLLM 0.19's `plugins/__init__.py` and `v1/worker/worker_base.py`, and vllm-ascend's
`worker/worker.py`: each worker loads the plugins, profiles its memory, and then serves.
"""

import json
import textwrap
from pathlib import Path

import pytest

from tests import processes
from tests.libraries import HEADER, KERNELS

SERVER = """
import json, multiprocessing, sys
from importlib.metadata import entry_points


def load_general_plugins():
    for plugin in entry_points(group="vllm.general_plugins", name="autoselect"):
        plugin.load()()


class Worker:
    def execute_model(self):
        import library, torch
        from autoselect import decisions, explain

        with explain() as seen:
            library.power[(1,)](x := torch.ones(16) * 2, N=16)
        assert torch.allclose(x, torch.ones(16) * 2)
        return [len(decisions()), len(seen.regions), [each.reason for each in seen.skipped]]

    def determine_available_memory(self):
        return self.execute_model()


def work():
    load_general_plugins(), load_general_plugins()
    assert "library" not in sys.modules
    from autoselect.kernel import devices
    from tests import scripted

    scripted.install()
    devices.Interpreter.untimed = None
    print(json.dumps([Worker().determine_available_memory(), Worker().execute_model()]))
"""


def serve(ending, status=0, **variables):
    Path("library.py").write_text(HEADER + KERNELS)
    Path("server.py").write_text(SERVER + textwrap.dedent(ending))
    return processes.run(["server.py"], status, env={"TRITON_INTERPRET": "1", **variables})


def test_spawned_worker_selects_a_kernel_but_not_while_it_profiles_its_memory():
    spawn = """
    if __name__ == "__main__":
        worker = multiprocessing.get_context("spawn").Process(target=work)
        worker.start(), worker.join()
        sys.exit(worker.exitcode)
    """
    profiling, serving = json.loads(serve(spawn, AUTOSELECT_PACKAGES="other, library").stdout)
    assert profiling[:2] == [0, 0] and "KV cache" in profiling[2][0]
    assert serving == [1, 1, []]


@pytest.mark.parametrize("variables", [{}, {"AUTOSELECT_PACKAGES": " "}])
def test_it_loads_nothing_unless_packages_are_named(variables):
    loaded = "{'autoselect', 'torch', 'triton'} & sys.modules.keys()"
    assert (
        serve(f"load_general_plugins(); print({loaded})", **variables).stdout == "{'autoselect'}\n"
    )


def test_name_that_cannot_be_imported_is_an_error():
    done = serve("load_general_plugins()", 1, AUTOSELECT_PACKAGES="vllm-ascend")
    assert "AUTOSELECT_PACKAGES: 'vllm-ascend' is not a name that `import` takes" in done.stderr
