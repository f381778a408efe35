"""For what torch 2.7 does otherwise than later versions."""

import pytest
import torch

IS_TORCH_2_7 = torch.__version__ < (2, 8)

needs_symbolic_floats = pytest.mark.skipif(IS_TORCH_2_7, reason="each float has a trace of its own")
