"""Our kernels inside another compiler's graph."""

from autoselect.model.stacking.choice import take_what_pays
from autoselect.model.stacking.host import Host

__all__ = ["Host", "take_what_pays"]
