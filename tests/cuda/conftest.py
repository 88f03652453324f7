"""Tests that need a GPU. `make test-cuda` runs them."""

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def to(shared_server, model_name):
    return {"address": shared_server.address, "model_name": model_name}


@pytest.fixture
def default_group(gpu):
    """One rank, and whatever backend torch chooses by itself."""
    device = torch.device("cuda", 0)
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    yield device
    dist.destroy_process_group()
