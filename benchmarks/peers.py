"""The same ops in NumPy and in ONNX Runtime, in float32 on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_ONNX_OPS = {
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "exp": "Exp",
    "log": "Log",
    "gelu": "Gelu",
    "softmax": "Softmax",
}
NAMES = tuple(_ONNX_OPS)


def _softmax(x: Any) -> Any:
    e = np.exp(x - x.max(-1, keepdims=True))
    return np.divide(e, e.sum(-1, keepdims=True), out=e)


# NumPy has no erf, and so no gelu.
_IN_NUMPY: dict[str, Callable[[Any], Any]] = {
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "exp": np.exp,
    "log": np.log,
    "softmax": _softmax,
}


def _in_onnx_runtime(name: str, x: Any) -> Callable[[], Any]:
    import onnx
    import onnxruntime

    given, result = (
        onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, x.shape) for n in "xy"
    )
    node = onnx.helper.make_node(_ONNX_OPS[name], ["x"], ["y"])
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], name, [given], [result]),
        opset_imports=[onnx.helper.make_opsetid("", 20)],
        ir_version=9,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, {"x": x})[0]


def peers(name: str, x: torch.Tensor, expected: torch.Tensor) -> dict[str, Callable[[], Any]]:
    found = {"onnxruntime": _in_onnx_runtime(name, x.numpy())}
    if name in _IN_NUMPY:
        found["numpy"] = functools.partial(_IN_NUMPY[name], x.numpy())
    for run in found.values():
        torch.testing.assert_close(torch.from_numpy(run()), expected, rtol=1e-4, atol=1e-5)
    return found
