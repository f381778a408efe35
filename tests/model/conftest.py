import pytest
import torch

from autoselect.core import notices


@pytest.fixture(autouse=True)
def fresh_dynamo(kernels_win):
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    # Dynamo swallows the error that the warning is turned into.
    assert not [topic for topic in notices.given if "Error: " in topic]
