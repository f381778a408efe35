"""An op with no variants. Its reference is read as catalogue ops, whose variants are searched."""

from autoselect.catalogue.subject import OpSubject, admitted_variants
from autoselect.errors import UnsupportedError
from autoselect.formula import text
from autoselect.formula.tree import Node, argument, substitute
from autoselect.pointwise.subject import LOOKUP
from autoselect.region import lowering, references, written_out
from autoselect.selection.subject import Formulations, picks_of
from autoselect.store.decision import Outcome

# The one formulation of a reference that holds no catalogue op.
AS_WRITTEN = "as_written"


class TracedSubject(OpSubject):
    def _read(self) -> Node:
        root = references.formula(self.op)
        return root if self.tolerance == "strict" else written_out.recognise(root)

    def formulations(self) -> Formulations:
        try:
            labels = lowering.axes(self._read())
        except UnsupportedError as error:
            return Formulations(
                {}, excluded=[Outcome(AS_WRITTEN, "unsupported", reason=str(error))]
            )
        axes = {
            label: admitted_variants(op, dtype, self.backend, self.tolerance)[0]
            for (op, dtype), label in labels.items()
        }
        extras = [*([] if axes else [AS_WRITTEN]), *([LOOKUP] if self.can_look_up else [])]
        return Formulations(axes, extras)

    def formula(self, name: str) -> Node:
        root, picks = self._read(), {} if name == AS_WRITTEN else picks_of(name)
        at_site = lowering.picked(lowering.axes(root), picks)
        operands = [argument(k, self.dtype) for k in range(self.op.arity)]
        return lowering.lower(substitute(root, operands), at_site, self.backend.device)

    def describe(self, name: str, formula: Node) -> str:
        return text.one_line(formula, [f"x{k}" for k in range(self.op.arity)])
