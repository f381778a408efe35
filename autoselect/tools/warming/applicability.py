"""Whether a decision made elsewhere would be used here, and if not, why."""

import torch

from autoselect.backends.layout import Layout
from autoselect.backends.protocol import fits
from autoselect.catalogue.definition import Definition, gate_of
from autoselect.catalogue.registry import by_name, definitions
from autoselect.core import settings
from autoselect.selection import fit
from autoselect.selection.recipe import LOOKUP
from autoselect.selection.store.decision import Decision


def _op_of(decision: Decision) -> Definition | None:
    named = (op for op in definitions() if op.name == decision.subject)
    return next((op for op in named if op.source_digest == decision.source), None)


class ThisMachine:
    def __init__(self) -> None:
        self._backends = fit.backends_here()

    def mismatch(self, decision: Decision) -> str | None:
        """How its key differs from any that this machine would ask for."""
        if difference := fit.machine_difference(decision, self._backends):
            return difference
        backend = self._backends[decision.device]
        toolchain = {**backend.toolchain(), **gate_of([])}
        if decision.kind == "op":
            if decision.subject not in by_name():
                return f"no op is named {decision.subject}; name its module with --import"
            if (op := _op_of(decision)) is None:
                return f"stale, since the variants of {decision.subject} have changed"
            toolchain |= gate_of([op])
        elif decision.toolchain.get("gate", "").startswith(toolchain["gate"]):
            toolchain["gate"] = decision.toolchain["gate"]  # The rest is of users' ops inside it.
        if decision.tolerance != (ours := str(settings.current().tolerance)):
            return f"tuned for the tolerance {decision.tolerance}, and here it is {ours}"
        if decision.toolchain != toolchain:
            return "stale, being of another build of the kernels, so only frozen mode uses them"
        return None

    def fault(self, decision: Decision) -> str | None:
        """Why a decision whose key does fit could never have been made."""
        recipe, op = decision.replacement_recipe, decision.kind == "op" and _op_of(decision)
        if not op or recipe is None or recipe.is_implementation or self.mismatch(decision):
            return None
        if recipe.name != decision.replacement:
            return f"its recipe builds {recipe.name}, and not {decision.replacement}"
        is_known = recipe == LOOKUP or all(p.form or p.variant in op.variants for p in recipe.picks)
        if op.variants and not is_known:
            return f"{decision.subject} has no variant named {recipe.name}"
        elements = torch.Size(decision.shape).numel()
        layout = Layout((elements,), (1,), 1, elements, ("full",), (0,))
        if not fits(decision.settings, self._backends[decision.device].launch_space(layout)):
            return f"the launch settings for {decision.subject} are out of bounds"
        return None
