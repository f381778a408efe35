"""For what torch 2.7 does otherwise than later versions."""

import torch

IS_TORCH_2_7 = torch.__version__ < (2, 8)
