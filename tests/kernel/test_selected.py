import sys

import pytest
import torch
import triton
import triton.language as tl

from autoselect import AutoselectWarning, autoselect, decisions
from tests.libraries import KERNELS, submodule, write_package


@autoselect
@triton.jit
def exponential(x, N: tl.constexpr):
    """Its docstring."""
    tl.store(x + tl.arange(0, N), tl.exp2(tl.load(x + tl.arange(0, N))))


def test_decorated_kernel_answers_for_the_original():
    assert (exponential.__name__, exponential.__doc__) == ("exponential", "Its docstring.")
    assert exponential.arg_names == ["x", "N"]


@pytest.mark.parametrize("selected", ["kernel", "package"])
def test_users_own_compile_captures_the_kernel_as_written_with_no_graph_break(
    selected, tmp_path, monkeypatch
):
    kernel = exponential
    if selected == "package":
        package = autoselect(write_package(tmp_path, monkeypatch, kernels=KERNELS))
        kernel = submodule(package, "kernels").power
    # Dynamo recognises kernels only on a machine that has a device for them.
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda *_, **__: True)
    targets = []

    def record(module, inputs):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return lambda *arguments: ()

    torch.compile(lambda x: kernel[(1,)](x, N=8), backend=record, fullgraph=True)(torch.ones(8))
    assert "triton_kernel_wrapper_mutation" in targets
    assert decisions() == []


@pytest.mark.parametrize(
    "option", [{"compiler": "eager"}, {"dynamic": True}, {"capture": "blocks"}]
)
def test_options_for_model_code_are_refused_on_a_package(option, tmp_path, monkeypatch):
    package = write_package(tmp_path, monkeypatch, kernels=KERNELS)
    with pytest.raises(TypeError, match=f"not for the Triton kernels of {package.__name__}"):
        autoselect(package, **option)


def test_package_with_no_kernel_says_so(tmp_path, monkeypatch):
    package = write_package(tmp_path, monkeypatch, layers="")
    with pytest.warns(
        AutoselectWarning, match=f"no Triton kernel is defined in {package.__name__}"
    ):
        assert autoselect(package) is package


def test_our_own_package_is_refused():
    with pytest.raises(TypeError, match="part of autoselect"):
        autoselect(sys.modules["autoselect"])


@pytest.mark.parametrize("is_tuned", [False, True])
def test_wrap_triton_takes_the_kernel_as_written(is_tuned):
    kernel = exponential
    if is_tuned:
        configs = [triton.Config({"N": 8})]
        kernel = triton.autotune(configs, [], restore_value=["x"], do_bench=print)(kernel)
    taken = torch.library.wrap_triton(kernel).kernel
    if is_tuned:
        assert (taken.restore_value, kernel.fn) == (["x"], exponential)
        taken = taken.fn
    assert taken is exponential.fn and not isinstance(exponential, triton.JITFunction)


def test_triton_op_launches_the_selected_kernel_in_eager_calls(monkeypatch):
    launches = []
    monkeypatch.setattr(type(exponential), "run", lambda *_, **given: launches.append(given["N"]))

    @torch.library.triton_op("autoselect_tests::exponential", mutates_args={"x"})
    def in_place(x: torch.Tensor) -> None:
        torch.library.wrap_triton(exponential)[(1,)](x, N=8)

    in_place(torch.ones(8))
    assert launches == [8]
