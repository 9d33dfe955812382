import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()
