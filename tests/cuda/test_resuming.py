"""Snapshots taken while the GPU is behind the host, and going on from them."""

import pytest
import torch
from torch import nn

import trainer_hooks
from tests.support.gpu import lag, on_host
from tests.support.state_dicts import assert_same_bits


class Net(nn.Module):
    def __init__(self, tables, seed):
        super().__init__()
        torch.manual_seed(seed)
        if tables == "plain":
            self.tables = nn.EmbeddingBag(4000, 56, mode="sum", device="cuda")
        else:
            from tests.cuda import test_fbgemm

            self.tables = test_fbgemm.make_tbe(test_fbgemm.LAYOUTS[tables], seed)
        self.top = nn.Sequential(nn.Dropout(), nn.Linear(56, 1, device="cuda"))

    def forward(self, ids):
        if isinstance(self.tables, nn.EmbeddingBag):
            return self.top(self.tables(ids.view(-1, 4)))
        return self.top(self.tables(ids, torch.arange(len(ids) + 1, device="cuda")))

    def values(self):
        if isinstance(self.tables, nn.EmbeddingBag):
            return on_host(self.state_dict())
        self.tables.flush()
        return on_host(
            dict(enumerate([*self.tables.split_embedding_weights(), *self.parameters()]))
        )


def build(tables, seed):
    model = Net(tables, seed)
    return model, torch.optim.Adam(model.parameters(), 0.01)


def fit(model, adam, steps):
    for _ in steps:
        lag(10)
        model(torch.randint(4000, (400,), device="cuda")).square().mean().backward()
        adam.step()
        adam.zero_grad()


@pytest.mark.parametrize("tables", ["plain", "device", "cached"])
def test_a_job_goes_on_from_a_snapshot_bit_for_bit(to, tables):
    if tables != "plain":
        pytest.importorskip("fbgemm_gpu")
    model, adam = build(tables, seed=0)
    with (
        pytest.raises(ZeroDivisionError),
        trainer_hooks.resume(model, **to, optimizers=[adam]) as stream,
    ):
        stream.flush()
        fit(model, adam, range(6))
        future = stream.async_snapshot()
        fit(model, adam, range(6, 12))
        assert future.result(60).progress.step == 6
        raise ZeroDivisionError  # so that the live model is no whole step

    resumed, resumed_adam = build(tables, seed=1)
    with trainer_hooks.resume(resumed, **to, optimizers=[resumed_adam]) as stream:
        assert stream.step == 6
        fit(resumed, resumed_adam, range(6, 12))
        assert stream.verify().ok
    assert_same_bits(resumed.values(), model.values())
