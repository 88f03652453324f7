"""What the trainer's state costs, and what is refused. Needs torch alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import trainer_hooks
from ps_client import errors
from tests.trainer_hooks.resume.plain_jobs import Counter, Vocabulary, adam_for, fit, net
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.loops import replay
from trainer_hooks.stream.trainer_state import StatePart


@pytest.mark.parametrize("resumed", [False, True])
def test_only_the_changed_rows_of_a_large_tensor_are_sent(to, resumed):
    def start():
        model, log, average = net(), Counter(), nn.Embedding(4096, 256)
        log.at = []
        stream = trainer_hooks.resume(model, **to, stateful={"log": log, "average": average})
        stream.flush()
        return stream, log, average

    stream, log, average = start()
    before = stream.stats().rows_sent
    assert before > 4096
    if resumed:
        stream.close()
        before, (stream, log, average) = 0, start()
    with stream:
        log.at.append("which moves all the small bytes that follow")
        average.weight.data[[7, 4000]] += 1
        stream.flush()
        assert stream.stats().rows_sent - before < 40


@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from([0, 9, 17_000, 40_000]), st.integers(0, 2)), max_size=3),
        max_size=4,
    )
)
def test_the_dirty_rows_turn_any_state_into_the_next(states):
    def rows_of(part, ids):
        batch = part.read(ids)
        return dict(zip(batch.ids.tolist(), map(bytes, batch.rows), strict=True))

    part, server = StatePart(Ranks()), {}
    for step, arrays in enumerate(states):
        state = {"arrays": [np.full(size, value, np.uint8) for size, value in arrays]}
        part.capture(step, state)
        dirty = part.take_dirty()
        server = {row: server[row] for row in server.keys() - set(dirty.tolist())} | rows_of(
            part, dirty
        )
        (fresh := StatePart(Ranks())).capture(step, state)
        assert server == rows_of(fresh, fresh.ids_from(0, 1000))


def test_extra_state_that_needs_pickle_is_refused_by_its_key(to):
    model = nn.Sequential(Vocabulary())
    model[0].rows = {"word": print}
    with pytest.raises(errors.InvalidInputError, match=r"\['0._extra_state'\]\['word'\]"):
        trainer_hooks.resume(model, **to)


def test_such_extra_state_does_not_keep_a_job_that_only_streams_from_its_snapshots(to):
    model = nn.Sequential(Vocabulary())
    model[0].rows = {"word": print}
    with trainer_hooks.attach(model, **to) as stream:
        assert stream.async_snapshot().result(60).whole


def test_an_optimizer_whose_state_was_not_saved_is_named(to):
    with trainer_hooks.attach(model := net(), **to) as stream:
        fit(model, adam_for(model))
        stream.async_snapshot().result(60)
    with pytest.raises(errors.ConflictError, match=r"the Adam of '0\.weight' trained the model"):
        trainer_hooks.resume(net(), **to)


def test_an_optimizer_that_the_next_run_lacks_is_named(to):
    adam = adam_for(model := net())
    with trainer_hooks.resume(model, **to):
        fit(model, adam)
    with pytest.raises(errors.ConflictError, match=r"had the Adam of '0\.weight'"):
        trainer_hooks.resume(net(), **to)


def test_an_optimizer_that_the_program_has_dropped_does_not_count(to, client):
    trial = adam_for(model := net())
    trial.itself = trial
    del trial
    with trainer_hooks.resume(model, **to) as stream:
        stream.flush()
    assert not client.table("0").state


def test_scalers_that_cannot_be_told_apart_are_refused(to):
    scalers = [torch.amp.GradScaler("cpu") for _ in range(2)]
    with pytest.raises(errors.InvalidInputError, match="2 GradScalers"):
        trainer_hooks.resume(net(), **to)
    scalers.clear()


def test_batches_go_through_one_epoch_after_another():
    batches = trainer_hooks.Batches(DataLoader(range(4), 2))
    found = [(next(batches).tolist(), batches.epoch) for _ in range(3)]
    assert found == [([0, 1], 0), ([2, 3], 0), ([0, 1], 1)]


def test_batches_tell_a_distributed_sampler_its_epoch():
    sampler = torch.utils.data.DistributedSampler(range(4), 2, 0)
    batches = trainer_hooks.Batches(DataLoader(range(4), 2, sampler=sampler))
    assert [(next(batches), sampler.epoch)[1] for _ in range(3)] == [0, 1, 2]


def test_a_loader_that_has_become_shorter_is_refused():
    before, after = trainer_hooks.Batches(range(5)), trainer_hooks.Batches(range(2))
    assert [next(before) for _ in range(3)] == [0, 1, 2]
    after.load_state_dict(before.state_dict())
    with pytest.raises(errors.ConflictError, match="drew 3 batches"):
        next(after)


def test_persistent_workers_are_refused_after_more_epochs_than_were_recorded(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_PAST_EPOCHS", 2)
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    before, after = (trainer_hooks.Batches(DataLoader([0], **workers)) for _ in range(2))
    assert [(next(before), before.epoch)[1] for _ in range(4)] == [0, 1, 2, 3]
    after.load_state_dict(before.state_dict())
    with pytest.raises(errors.ConflictError, match=r"persistent_workers .* more than 2 passes"):
        next(after)


@pytest.mark.parametrize(
    ("loader", "ahead", "message"),
    [(iter([1]), None, "iterated again"), ([], None, "no batches"), ([1], -1, "ahead")],
)
def test_bad_arguments_of_batches_are_named(loader, ahead, message):
    with pytest.raises(errors.InvalidInputError, match=message):
        next(trainer_hooks.Batches(loader, ahead=ahead))
