import pytest
import torch

from autoselect.core import errors


@pytest.fixture(autouse=True)
def fresh_dynamo(kernels_win):
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    # Dynamo swallows the error that the warning is turned into.
    assert not [topic for topic in errors._warned if "Error: " in topic]
