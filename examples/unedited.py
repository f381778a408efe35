"""A training script that knows nothing of autoselect. Try `autoselect run examples/unedited.py`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.up(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.scale)
        gelu = 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        return x + self.down(gelu)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), Block(32), Block(32), nn.Linear(32, 1))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02)
    for step in range(2001):
        points = torch.randn(4096, 2)
        loss = F.mse_loss(model(points)[:, 0], points.prod(-1).sin())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 1000 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
