import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo(kernels_win):
    torch.compiler.reset()
    torch.manual_seed(0)
