"""Each function with its arguments. If one requires a gradient, the backward pass is timed too."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

INTEREST, TEMPERATURE = 0.03, 0.7


def _normal_distribution(z: Tensor) -> Tensor:
    return 0.5 * (1 + torch.erf(z / math.sqrt(2)))


def black_scholes(price: Tensor, strike: Tensor, time: Tensor, sigma: Tensor) -> Tensor:
    deviation = sigma * torch.sqrt(time)
    d1 = (torch.log(price / strike) + (INTEREST + 0.5 * sigma**2) * time) / deviation
    received = price * _normal_distribution(d1)
    return received - strike * torch.exp(-INTEREST * time) * _normal_distribution(d1 - deviation)


def gaussian_mixture(x: Tensor, centre: Tensor, log_sigma: Tensor, log_prior: Tensor) -> Tensor:
    z = (x - centre) * torch.exp(-log_sigma)
    return torch.logsumexp(log_prior - 0.5 * z**2 - log_sigma, dim=-1)


def focal_loss(scores: Tensor, labels: Tensor) -> Tensor:
    p = torch.sigmoid(scores)
    unweighted = F.binary_cross_entropy_with_logits(scores, labels, reduction="none")
    missed = 1 - p * labels - (1 - p) * (1 - labels)
    return ((0.75 - 0.5 * labels) * unweighted * missed**2).mean()


def policy_loss(scores: Tensor, taken: Tensor, before: Tensor, advantages: Tensor) -> Tensor:
    log_policy = torch.log_softmax(scores / TEMPERATURE, dim=-1)
    change = torch.exp(log_policy.gather(-1, taken[..., None]).squeeze(-1) - before)
    return -torch.min(change * advantages, change.clamp(0.8, 1.2) * advantages).mean()


def huber(error: Tensor) -> Tensor:
    return torch.where(error.abs() < 1, 0.5 * error * error, error.abs() - 0.5)


def snake(x: Tensor) -> Tensor:
    return x + torch.sin(x) ** 2


def variational_bound(mean: Tensor, log_variance: Tensor, noise: Tensor, prior: Tensor) -> Tensor:
    """A one-sample estimate of the divergence from a Cauchy prior."""
    sample = mean + torch.exp(0.5 * log_variance) * noise
    of_posterior = -0.5 * (log_variance + noise**2)
    return (of_posterior + torch.log1p((sample - prior) ** 2)).mean()


def haversine(latitude: Tensor, longitude: Tensor, to_latitude: Tensor, east: Tensor) -> Tensor:
    along = torch.cos(latitude) * torch.cos(to_latitude) * torch.sin((east - longitude) / 2) ** 2
    return 2 * 6371 * torch.asin(torch.sqrt(torch.sin((to_latitude - latitude) / 2) ** 2 + along))


def preference_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    margin = 0.1 * (chosen - rejected)
    return (-0.9 * F.logsigmoid(margin) - 0.1 * F.logsigmoid(-margin)).mean()


def gabor(x: Tensor, frequency: Tensor, width: Tensor) -> Tensor:
    return torch.exp(-((width * x) ** 2)) * torch.cos(frequency * x)


#: The work was tuned on these.
TUNED_ON = {
    black_scholes: lambda: [torch.rand(2**20) + 0.5 for _ in range(4)],
    gaussian_mixture: lambda: [torch.randn(16384, 1), *(torch.randn(64) * 0.3 for _ in range(3))],
    focal_loss: lambda: [
        torch.randn(8192, 80, requires_grad=True),
        (torch.rand(8192, 80) > 0.9).float(),
    ],
    policy_loss: lambda: [
        torch.randn(2, 32, 49152, requires_grad=True),
        torch.randint(49152, (2, 32)),
        torch.full((2, 32), -11.0),
        torch.randn(2, 1),
    ],
    huber: lambda: [torch.randn(1024, 1024)],
    snake: lambda: [torch.randn(1024, 1024)],
}
#: These were written afterwards.
HELD_OUT = {
    variational_bound: lambda: [
        *(torch.randn(4096, 256, requires_grad=True) for _ in range(2)),
        torch.randn(4096, 256),
        torch.randn(256),
    ],
    haversine: lambda: [torch.rand(2**20) * 2 - 1 for _ in range(4)],
    preference_loss: lambda: [torch.randn(1024, 1024, requires_grad=True), torch.randn(1024, 1024)],
    gabor: lambda: [torch.randn(4096, 256), torch.rand(256) * 30, torch.rand(256)],
}
