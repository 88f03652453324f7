"""Streaming and restoring under torch's settings for the whole process."""

import contextlib

import pytest
import torch
from torch import nn

import trainer_hooks
from tests.support.state_dicts import assert_same_bits


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def build():
    model = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 5003), nn.Linear(5003, 2))
    model[2].weight = nn.Parameter(model[2].weight.detach().t().contiguous().t())
    return model, torch.optim.Adam(model.parameters(), torch.tensor(0.01))


def fit(model, adam):
    adam.zero_grad()
    model(torch.arange(5)).square().sum().backward()
    adam.step()


@pytest.mark.parametrize(
    "setting",
    # The meta device stands in for a GPU: what is made there by mistake has no values.
    [deterministic, lambda: torch.device("meta")],
    ids=["deterministic_algorithms", "another_default_device"],
)
def test_a_job_resumes_bit_for_bit(to, setting):
    (first, adam), (second, other_adam) = build(), build()
    with setting():
        stream = trainer_hooks.resume(first, **to, optimizers=[adam])
    fit(first, adam)
    with setting(), stream:
        stream.async_snapshot().result(60)
    with setting():
        trainer_hooks.resume(second, **to, optimizers=[other_adam]).close()
    fit(first, adam)
    fit(second, other_adam)
    assert_same_bits(second.state_dict(), first.state_dict())
