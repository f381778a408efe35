"""Whether a decision made elsewhere would be used here, and if not, why."""

import torch

from autoselect import settings
from autoselect.backends.layout import Layout
from autoselect.backends.protocol import fits
from autoselect.catalogue.definition import gate_of
from autoselect.catalogue.registry import registered_ops
from autoselect.catalogue.subject import IN_HALF
from autoselect.pointwise.subject import LOOKUP
from autoselect.selection import fit
from autoselect.store.decision import Decision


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
            op = registered_ops().get(decision.subject)
            if op is None:
                return f"no op is named {decision.subject}; name its module with --import"
            if op._definition.source_digest != decision.source:
                return f"the variants of {decision.subject} have changed"
            toolchain |= gate_of([op._definition])
        elif decision.toolchain.get("gate", "").startswith(toolchain["gate"]):
            toolchain["gate"] = decision.toolchain["gate"]  # The rest is of users' ops inside it.
        if decision.tolerance != (ours := str(settings.current().tolerance)):
            return f"tuned for the tolerance {decision.tolerance}, and here it is {ours}"
        if decision.toolchain != toolchain:
            return "tuned with another build of the kernels, so only frozen mode uses them here"
        return None

    def fault(self, decision: Decision) -> str | None:
        """Why a decision whose key does fit could never have been made."""
        name = decision.replacement
        if decision.kind != "op" or name is None or self.mismatch(decision):
            return None
        variants = registered_ops()[decision.subject]._definition.variants
        if variants and name.removesuffix(IN_HALF) not in (*variants, LOOKUP):
            return f"{decision.subject} has no variant named {name}"
        elements = torch.Size(decision.shape).numel()
        layout = Layout((elements,), (1,), 1, elements, ("full",), (0,))
        if not fits(decision.settings, self._backends[decision.device].launch_space(layout)):
            return f"the launch settings for {decision.subject} are out of bounds"
        return None
