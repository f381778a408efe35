"""The `buffer` findings. A tile whose size was guessed says nothing of the real one."""

from collections.abc import Iterator, Sequence

from autoselect.backends.npu import OVERFLOW, UNIFIED_BUFFER_KIB
from autoselect.core.dtypes import FLOATS, short_name
from autoselect.tools.advice.arguments import Arguments
from autoselect.tools.advice.findings import Finding
from autoselect.tools.advice.trials import Trial, Trials

_UNBUFFERED = (
    f"it fits the {UNIFIED_BUFFER_KIB} KiB Unified Buffer only without multi-buffering, so its "
    "loads cannot overlap its arithmetic"
)


def _described(tile: dict[str, str], arguments: Arguments) -> str:
    guessed = {each.dtype for name, each in arguments.types.items() if name in arguments.guessed}
    told = [f"{name}={value}" for name, value in tile.items()]
    told += [f"{short_name(dtype)} assumed" for dtype in sorted(guessed & FLOATS.keys())]
    return f" ({', '.join(told)})" if told else ""


def findings(compiler: Trials, trials: Sequence[Trial]) -> Iterator[Finding]:
    faults = [(arguments, reason) for arguments, reason in compiler.failures if OVERFLOW in reason]
    faults += [(t.arguments, _UNBUFFERED) for t in trials if t.compiled.lost_multibuffering]
    kernel, sizes, told = compiler.kernel, compiler.usage.sizes, []
    for arguments, reason in faults:
        if (tile := arguments.shown(sizes)) not in told and not arguments.guessed & sizes:
            told.append(tile)
            message = f"{reason}{_described(tile, arguments)}. Use a smaller tile"
            place = (kernel.document.path, kernel.definition.lineno)
            overflows = OVERFLOW in reason
            yield Finding("buffer", *place, message, size=overflows, fails_check=overflows)
