"""The `buffer` findings. A tile whose size was guessed says nothing of the real one."""

from collections.abc import Iterator, Sequence

from autoselect.backends.npu import OVERFLOW, UNIFIED_BUFFER_KIB
from autoselect.core.dtypes import FLOATS, short_name
from autoselect.kernel.term_reading import Visit
from autoselect.kernel.terms import parts
from autoselect.tools.advice import causes
from autoselect.tools.advice.arguments import Arguments
from autoselect.tools.advice.changes import Changes
from autoselect.tools.advice.findings import Finding
from autoselect.tools.advice.trials import Trial

_UNBUFFERED = (
    f"it fits the {UNIFIED_BUFFER_KIB} KiB Unified Buffer only without multi-buffering, so its "
    "loads cannot overlap its arithmetic"
)


def _described(tile: dict[str, str], arguments: Arguments) -> str:
    guessed = {each.dtype for name, each in arguments.types.items() if name in arguments.guessed}
    told = [f"{name}={value}" for name, value in tile.items()]
    told += [f"{short_name(dtype)} assumed" for dtype in sorted(guessed & FLOATS.keys())]
    return f" ({', '.join(told)})" if told else ""


def _remedy(visits: Sequence[Visit], arguments: Arguments) -> str:
    for _, access in causes.strided(visits, arguments.constants):
        if access.name == "load" and any(t.op == "shaped" for t in parts([access.address])):
            return (
                f"The load on line {access.call.lineno} is strided along its last axis, and the "
                "compiler may pad each such element to 32 bytes: load it by rows and use "
                "`tl.trans`, or use a smaller tile"
            )
    return "Use a smaller tile"


def findings(changes: Changes, trials: Sequence[Trial]) -> Iterator[Finding]:
    compiler = changes.compiler
    faults = [(arguments, reason) for arguments, reason in compiler.failures if OVERFLOW in reason]
    faults += [(t.arguments, _UNBUFFERED) for t in trials if t.compiled.lost_multibuffering]
    kernel, sizes, told = compiler.kernel, compiler.usage.sizes, []
    for arguments, reason in faults:
        if (tile := arguments.shown(sizes)) not in told and not arguments.guessed & sizes:
            told.append(tile)
            message = f"{reason}{_described(tile, arguments)}. {_remedy(changes.visits, arguments)}"
            place = (kernel.document.path, kernel.definition.lineno)
            overflows = OVERFLOW in reason
            yield Finding("buffer", *place, message, overflows, fails_check=overflows, cause="tile")
