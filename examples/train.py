"""Train a small transformer with one decorated line. It learns to count in threes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autoselect import autoselect, decisions

VOCABULARY, LENGTH = 64, 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gate, self.up = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def transformer(width: int = 128) -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.Embedding(VOCABULARY, width), Block(width), Block(width)]
    return nn.Sequential(*layers, nn.RMSNorm(width, 1e-6), nn.Linear(width, VOCABULARY))


def train_step(model: nn.Module, optimiser: torch.optim.Optimizer, step: int) -> float:
    start = torch.randint(VOCABULARY, (16, 1), generator=torch.Generator().manual_seed(step))
    tokens = ((start + 3 * torch.arange(LENGTH + 1)) % VOCABULARY).to(
        next(model.parameters()).device
    )
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.item()


if __name__ == "__main__":
    model = autoselect(transformer())
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for step in range(20):
        print(f"step {step}: loss {train_step(model, optimiser, step):.4f}")
    for decision in decisions():
        print(f"{decision.subject}: {decision.winner}, {decision.speedup}x")
