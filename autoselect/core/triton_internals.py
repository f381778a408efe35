"""What the package uses of Triton beyond its documented interface. Importing it needs no Triton.

Each raises if Triton has changed. That fails one candidate or one selection, and the original runs.
"""

import functools
import inspect
import os
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any


def _is_a(value: object, *classes: str) -> bool:
    return any(kind.__name__ in classes for kind in type(value).__mro__)


def is_jit(value: object) -> bool:
    return _is_a(value, "JITFunction", "InterpretedFunction")


def is_launchable(value: object) -> bool:
    """A jit function, or one under `autotune` and the like."""
    return is_jit(value) or _is_a(value, "KernelInterface")


def is_interpreted(jit: object) -> bool:
    return _is_a(jit, "InterpretedFunction")


def source_text(jit: Any) -> str:
    # `src` was read at decoration, so it stays true if the file is edited afterwards.
    return str(getattr(jit, "src", None) or textwrap.dedent(inspect.getsource(jit.fn)))


def compiler_flags(jit: Any) -> dict[str, Any]:
    """Those for Huawei's compiler, as the keyword that triton-ascend's `jit` takes them in."""
    flags = getattr(jit, "bishengir_option", None)
    return {"options": flags} if flags else {}


def as_builtin(function: Callable[..., Any]) -> Callable[..., Any]:
    """Triton calls such a function while compiling, instead of trying to compile it."""

    def builtin(*arguments: Any, _semantic: Any = None, _builder: Any = None) -> Any:
        return function(*arguments)

    vars(builtin)["__triton_builtin__"] = True
    return builtin


def fuses_floats(requested: bool | None) -> bool:
    """`requested` is a launch's `enable_fp_fusion`. Older Tritons have no knob for its default."""
    import triton

    knobs = getattr(getattr(triton, "knobs", None), "language", None)
    default = getattr(knobs, "default_fp_fusion", os.getenv("TRITON_DEFAULT_FP_FUSION") != "0")
    is_forbidden = getattr(knobs, "force_disable_fp_fusion", False)
    return bool(default if requested is None else requested) and not is_forbidden


@functools.cache
def give_torch_kernels_through(unwrap: Callable[[Any], Any]) -> None:
    """Dynamo and `wrap_triton` both take a kernel in through this one method."""
    from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier

    torchs_own = TritonHOPifier.init_variable

    @functools.wraps(torchs_own)
    def init_variable(self: Any, variable: Any, kernel: Any, *args: Any, **keywords: Any) -> None:
        torchs_own(self, variable, unwrap(kernel), *args, **keywords)

    TritonHOPifier.init_variable = init_variable  # type: ignore[method-assign]


def is_wrap_triton(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == (
        "torch._library.triton",
        "wrap_triton",
    )


def has_ascend_backend() -> bool:
    import triton

    return "ascend" in triton.backends.backends


def ascend_vector_cores(index: int) -> int:
    import triton

    return int(triton.runtime.driver.active.utils.get_device_properties(index)["num_vectorcore"])


def ascend_front_end(
    function: Any, signature: dict[str, str], constants: dict[str, Any], architecture: str
) -> tuple[Any, Any, Any]:
    """The backend, its options, and the function as Triton's IR."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    backend, context = make_backend(GPUTarget("npu", architecture, 0)), ir.context()
    options = backend.parse_options({})
    ir.load_dialects(context)
    generators = backend.get_codegen_implementation(), backend.get_module_map()
    source = ASTSource(function, signature, constants)
    return backend, options, source.make_ir(options, *generators, context)


def ascend_linalg(
    function: Any, signature: dict[str, str], constants: dict[str, Any], architecture: str
) -> str:
    """`triton.compile` would go on into CANN, so its first two stages are driven from here."""
    backend, options, module = ascend_front_end(function, signature, constants, architecture)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options)
    metadata = {"target": backend.target, **vars(options)}
    text = str(stages["ttir"](module, metadata))
    return re.sub(r', mix_mode\s*=\s*"[^"]*"', "", stages["ttadapter"](text, metadata))


def nvidia_tool(name: str) -> Path | None:
    """One of those that come with Triton."""
    import triton

    path = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / name
    return path if path.exists() else None


def nvidia_front_end(source: Any, target: Any, options: dict[str, Any]) -> None:
    """The first stage of `triton.compile` alone, which its cache would skip."""
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    backend, context = make_backend(target), ir.context()
    parsed = backend.parse_options(options)
    ir.load_dialects(context)
    backend.load_dialects(context)
    first = [target] if "target" in inspect.signature(source.make_ir).parameters else []
    generators = backend.get_codegen_implementation(parsed), backend.get_module_map()
    source.make_ir(*first, parsed, *generators, context)


def failing_line(error: BaseException | None) -> str | None:
    """The line of a kernel or helper that Triton's front end stopped at."""
    found = None
    while error is not None:
        if (source := getattr(error, "src", None)) and hasattr(error.node, "lineno"):  # type: ignore[attr-defined]
            found = source.split("\n")[error.node.lineno - 1].strip()  # type: ignore[attr-defined]
        error = error.__cause__
    return found
