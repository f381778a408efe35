"""How one kind of call is served."""

from dataclasses import dataclass
from typing import Any

from autoselect.selection.store.decision import Decision


@dataclass(frozen=True, eq=False)
class Plan:
    #: A function of the operands, or for a user's kernel the jit function to launch.
    run: Any
    #: Why no kernel of ours runs, if none does.
    reason: str | None = None
    decision: Decision | None = None
    #: False if the next call of this kind may be served otherwise, as after a graph's capture.
    is_final: bool = True
