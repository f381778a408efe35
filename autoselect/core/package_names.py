"""The packages whose Triton kernels are selected under `autoselect run`, and in vLLM."""

import os

from autoselect.core.errors import InputError

VARIABLE = "AUTOSELECT_PACKAGES"


def parse(text: str, source: str) -> list[str]:
    names = text.replace(",", " ").split()
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise InputError(
                f"{source}: {name[:60]!r} is not a name that `import` takes, as vllm_ascend is"
            )
        if name.partition(".")[0] == "autoselect":
            raise InputError(f"{source}: the kernels of {name} are selected already")
    return names


def from_environment() -> list[str]:
    return parse(os.environ.get(VARIABLE, ""), VARIABLE)
