"""A model whose modules change after `attach` is streamed as it is, or is refused by name."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune

import trainer_hooks
from ps_client import errors
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_server_has


@pytest.fixture
def model():
    return nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 2), nn.Linear(2, 2), nn.ReLU())


@pytest.fixture
def attach(to):
    streams = []

    def attach_and_flush(model, **options):
        streams.append(trainer_hooks.attach(model, **to, **options))
        streams[-1].flush()
        return streams[-1]

    yield attach_and_flush
    for stream in streams:
        with contextlib.suppress(errors.PSError):
            stream.close()


def fit(model):
    model.zero_grad()
    model(torch.arange(9)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def swap(model):
    model[1], model[2] = model[2], model[1]


CHANGES = {
    "'0' has been replaced": lambda model: model.__setitem__(0, nn.Embedding(12, 2)),
    "'4' has been added": lambda model: model.append(nn.Linear(2, 2)),
    "'2' has been removed": lambda model: model.__setitem__(2, nn.Identity()),
    "'1' has been replaced": swap,
    "'1' has gained or lost 'weight'": lambda model: prune.identity(model[1], "weight"),
    "'0' changed its shape": lambda model: setattr(model[0].weight, "data", torch.ones(12, 2)),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_flush_names_the_change(model, attach, message):
    stream = attach(model)
    CHANGES[message](model)
    with pytest.raises(errors.PSError, match=message):
        stream.flush()


def test_a_changed_model_gives_no_snapshot(model, attach, client):
    stream = attach(model)
    model[0] = nn.Embedding(9, 2)
    assert "'0' has been replaced" in str(stream.async_snapshot().exception(60))
    assert client.snapshots() == []


def test_a_changed_model_is_not_settled_by_closing(model, attach, client):
    stream = attach(model)
    model[1] = nn.Linear(2, 2)
    fit(model)
    with pytest.raises(errors.InvalidInputError, match="'1' has been replaced"):
        stream.close()
    assert (client.progress().step, client.progress().settled) == (0, False)


def test_no_step_is_reported_until_the_module_is_back(model, attach, client):
    stream, original = attach(model, interval=0.01), model[2]
    model[2] = nn.Identity()
    fit(model)
    wait_until(lambda: client.get("0", range(9)).rows.tolist() == model[0].weight.tolist())
    assert client.progress().step == 0 and "'2' has been removed" in stream.stats().waiting_for
    model[2] = original
    wait_until(lambda: client.progress().step == 1)
    assert_server_has(client, model.state_dict())


def test_with_stop_on_error_training_stops(model, attach):
    stream = attach(model, interval=0.01, stop_on_error=True)
    model[0] = nn.Embedding(12, 2)
    wait_until(lambda: stream.error)
    with pytest.raises(errors.InvalidInputError, match="'0' has been replaced"):
        fit(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__setitem__(1, checkpoint_wrapper(model[1])),
        lambda model: model.__setitem__(3, nn.Tanh()),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(9, 2))),
        lambda model: model.register_buffer("scratch", torch.ones(1), persistent=False),
    ],
    ids=["wrapper", "no_tensors", "same_shape", "unsaved_buffer"],
)
def test_a_change_that_keeps_the_state_dicts_layout_is_streamed(model, attach, client, change):
    stream = attach(model)
    change(model)
    fit(model)
    stream.flush()
    assert_server_has(client, model.state_dict())


def test_without_dense_only_tables_count(model, attach, client):
    stream = attach(model, dense=False)
    model[1] = nn.Linear(2, 2)
    fit(model)
    stream.flush()
    assert client.get("0", range(9)).rows.tolist() == model[0].weight.tolist()


@pytest.mark.torchrec
def test_a_tbe_whose_tensor_is_replaced_is_named(attach):
    from tests.support.tbes import make_tbe

    stream = attach(tbe := make_tbe())
    tbe.weights_host = nn.Parameter(tbe.weights_host.detach().clone())
    with pytest.raises(errors.InvalidInputError, match="weights_host of the TBE"):
        stream.flush()


@pytest.mark.torchrec
def test_a_pool_that_is_resized_is_named(attach):
    from torchrec.modules.tensor_pool import TensorPool

    stream = attach(pool := TensorPool(5, 2, torch.float32, torch.device("cpu")))
    pool._pool = torch.ones(8, 2)
    with pytest.raises(errors.PSError, match=r"changed its shape from \(5, 2\) to \(8, 2\)"):
        stream.flush()
