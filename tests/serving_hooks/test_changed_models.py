"""Models that are cast, moved, loaded or written after `follow`, and torch's weight caches."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import serving_hooks
from ps_client import errors
from serving_hooks.follower import loop
from serving_hooks.replica import sink
from tests.support import inference
from tests.support.inference import dlrm, freshly_quantized, outputs, publish, quantized

pytestmark = pytest.mark.torchrec

IDS = torch.arange(10)


def ranker():
    return nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3))


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(loop, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(loop, "_fresh_pauses", lambda: loop.backoff(0.01))


@pytest.fixture
def release(client, writer):
    """Sends a model as the next step, and promotes a snapshot of it."""

    def release(source):
        step = len(client.snapshots()) + 1
        publish(writer, source.state_dict(), step)
        client.promote(client.create_snapshot(f"s{step}").name)
        return source

    return release


def swapped(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


CHANGES = {
    "double": lambda model: model.double(),
    "half and back": lambda model: model.half().float(),
    "swapped tensors": swapped,
    "shared memory": lambda model: model.share_memory(),
    "to_empty": lambda model: model.to_empty(device="cpu"),
    "data": lambda model: setattr(model[0].weight, "data", torch.ones(10, 4)),
    "parameter": lambda model: setattr(model[1], "bias", nn.Parameter(torch.ones(3))),
    "module": lambda model: model.__setitem__(1, nn.Linear(4, 3)),
    "load": lambda model: model.load_state_dict(ranker().state_dict()),
    "assign": lambda model: model.load_state_dict(ranker().state_dict(), assign=True),
    "initialized": lambda model: model[1].reset_parameters(),
    "written through the state_dict": lambda model: model.state_dict()["0.weight"][3].zero_(),
}


def predicts_as(model, source):
    got = model(IDS)
    return torch.equal(got, copy.deepcopy(source).to(got.dtype)(IDS))


@pytest.mark.parametrize("how", CHANGES)
def test_the_very_next_call_of_a_changed_model_sees_its_snapshot(to, release, how):
    source, model = release(ranker()), ranker()
    with serving_hooks.follow(model, **to, label="production") as replica:
        replica.wait_until_ready(60)
        CHANGES[how](model)
        assert predicts_as(model, source)
        source = release(ranker())
        replica.wait_for_snapshot("s2", 60)
        assert predicts_as(model, source)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_live_replica_is_not_ready_from_a_cast_until_it_has_a_new_copy(to, release, compiled):
    source, model = release(ranker()), ranker()
    model = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    with serving_hooks.follow(model, **to) as replica:
        replica.wait_for_step(1)
        with replica.paused():
            model(IDS)
            model.half().double()
            assert (replica.ready, replica.step, replica.stats().ready) == (False, None, False)
        replica.wait_until_ready(60)
        assert predicts_as(model, source)
        assert "'0' was cast, moved or replaced" in replica.stats().last_error


def test_a_live_replica_is_not_ready_from_a_write_in_place_until_it_has_a_new_copy(to, release):
    source = release(ranker())
    with serving_hooks.follow(model := ranker(), **to) as replica:
        replica.wait_for_step(1)
        with replica.paused(), torch.inference_mode():
            model[0].weight.zero_()
            assert not replica.ready
        replica.wait_until_ready(60)
        assert predicts_as(model, source)
        assert "'0' was written in place" in replica.stats().last_error


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_a_write_to_a_quantized_table_is_undone(to, release, dtype):
    source, model = release(dlrm()), quantized(dlrm(), dtype)
    with serving_hooks.follow(model, **to, label="production") as replica:
        replica.wait_until_ready(60)
        model.state_dict()[inference.table_name("item") + ".weight"].zero_()
        assert torch.equal(outputs(model), outputs(freshly_quantized(source.state_dict(), dtype)))


def test_an_embedding_that_renormalizes_its_rows_costs_no_copy(to, release):
    source, model = (nn.Sequential(nn.Embedding(10, 4, max_norm=0.5)) for _ in range(2))
    release(source)
    with serving_hooks.follow(model, **to) as replica:
        replica.wait_for_step(1)
        assert torch.equal(model(IDS), source(IDS))
        assert (replica.ready, replica.stats().errors) == (True, 0)


@pytest.mark.parametrize("how", ["quantized", "sharded and loaded", "sharded and reallocated"])
def test_torchrec_tables_are_followed_wherever_they_go(to, release, how):
    source, model = release(dlrm()), dlrm() if how == "quantized" else inference.sharded()
    with serving_hooks.follow(model, **to, label="production") as replica:
        replica.wait_until_ready(60)
        if how == "quantized":
            quantized(model)
        elif how == "sharded and loaded":
            model.load_state_dict(inference.sharded().state_dict())
        else:
            for tbe in model.module.get_submodule(inference.COLLECTION).tbes_configs():
                tbe.weights_host = tbe.weights_host.clone().zero_()
        assert torch.equal(outputs(model), outputs(freshly_quantized(source.state_dict())))


def test_wrapping_a_module_or_changing_an_excluded_one_costs_no_copy(to, release):
    release(ranker())
    model = ranker().append(nn.Linear(3, 1))
    with serving_hooks.follow(model, **to, exclude="2.*") as replica:
        replica.wait_for_step(1)
        model[1] = torch.compile(model[1], backend="eager")
        model[2].double().reset_parameters()
        model.load_state_dict({"2.bias": torch.ones(1)}, strict=False)
        release(ranker())
        replica.wait_for_step(2)
        assert (replica.stats().table_copies, replica.stats().errors) == (3, 0)


def test_a_model_that_can_no_longer_be_followed_says_so_in_each_call(to, release):
    release(ranker())
    with serving_hooks.follow(model := ranker(), **to, label="production") as replica:
        replica.wait_until_ready(60)
        model.to("meta")
        with pytest.raises(errors.InvalidInputError, match="on the meta device"):
            model(IDS)
        assert not replica.ready


def test_a_model_that_keeps_replacing_a_tensor_is_refused(to, release, monkeypatch):
    monkeypatch.setattr(sink, "_MOST_RESETS", 1)
    release(ranker())
    with serving_hooks.follow(model := ranker(), **to) as replica:
        for _ in range(2):
            replica.wait_until_ready(60)
            CHANGES["parameter"](model)
        with pytest.raises(errors.InvalidInputError, match=r"'1\.bias' .* `exclude`"):
            replica.wait_until_ready(60)


def normalized():
    model = ranker()
    parametrizations.weight_norm(model[1])
    return model


@pytest.mark.parametrize("options", [{}, {"label": "production"}], ids=["live", "label"])
@pytest.mark.parametrize(
    ("build", "block"),
    [(ranker, lambda: torch.autocast("cpu")), (normalized, parametrize.cached)],
    ids=["autocast", "parametrize"],
)
def test_a_long_block_that_caches_weights_sees_each_update(to, release, options, build, block):
    sources, model = [build(), build()], build()
    with block():
        expected = [source(IDS) for source in sources]
    with serving_hooks.follow(model, **to, **options) as replica, block():
        for step, source in enumerate(sources, 1):
            release(source)
            replica.wait_for_step(step)
            assert torch.equal(model(IDS), expected[step - 1])
