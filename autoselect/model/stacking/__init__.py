"""Our kernels inside another compiler's graph."""

from autoselect.model.stacking.choice import take_what_pays
from autoselect.model.stacking.inner_compiler import InnerCompiler

__all__ = ["InnerCompiler", "take_what_pays"]
