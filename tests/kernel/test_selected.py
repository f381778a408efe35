import torch
import triton
import triton.language as tl

from autoselect import autoselect, decisions


@autoselect
@triton.jit
def exponential(x, N: tl.constexpr):
    """Its docstring."""
    tl.store(x + tl.arange(0, N), tl.exp2(tl.load(x + tl.arange(0, N))))


def test_decorated_kernel_answers_for_the_original():
    assert (exponential.__name__, exponential.__doc__) == ("exponential", "Its docstring.")
    assert exponential.arg_names == ["x", "N"]


def test_users_own_compile_captures_the_kernel_as_written_with_no_graph_break(monkeypatch):
    # Dynamo recognises kernels only on a machine that has a device for them.
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda *_, **__: True)
    targets = []

    def record(module, inputs):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return lambda *arguments: ()

    torch.compile(lambda x: exponential[(1,)](x, N=8), backend=record, fullgraph=True)(
        torch.ones(8)
    )
    assert "triton_kernel_wrapper_mutation" in targets
    assert decisions() == []
