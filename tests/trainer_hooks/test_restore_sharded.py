"""One run after another: takeover, restore under another plan or world size, and snapshots."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import trainer_hooks
from ps_client import Client, errors
from tests.support.installing import installed
from tests.support.ranks import RankPool, pool_fixture
from tests.support.recsys import (
    ADAGRAD,
    FLAG,
    ROWWISE_ADAGRAD,
    Model,
    batch,
    dense_optimizer,
    flush_and_compare,
    shard,
    train,
    whole,
)
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_same_bits, assert_server_has, stored_state

pytestmark = pytest.mark.torchrec
ranks = pool_fixture(2)

kept = {}  # on each rank, between calls


def stream_a_model(to, sharding="row_wise", fused_params=None, **options):
    model = shard(Model(), sharding, fused_params={**FLAG, **(fused_params or {})})
    with trainer_hooks.attach(model, **to, **options) as stream:
        train(model, dense_optimizer(model), range(5))
        return flush_and_compare(stream, model), whole_state(model)


def whole_state(model):
    state = model.fused_optimizer.state_dict()["state"]
    return whole({f"{key}.{name}": v for key in state for name, v in state[key].items()})


def restore_a_model(to, sharding, fused_params=None, **options):
    model = shard(Model(), sharding, fused_params=fused_params)
    step = trainer_hooks.restore(model, **to, **options)
    return step, whole(model.state_dict()), whole_state(model)


@pytest.mark.parametrize("size", [1, 3])
def test_a_model_from_two_ranks_restores_on_another_number(ranks, to, size):
    expected, state = ranks.run(stream_a_model, to, "row_wise", ADAGRAD, optimizer_state=True)[0]
    with RankPool(size) as others:
        for sharding in ("row_wise", "column_wise", {"a": "table_wise", "b": "data_parallel"}):
            for step, found, found_state in others.run(restore_a_model, to, sharding, ADAGRAD):
                assert step == 5
                assert_same_bits(found, expected)
                assert_same_bits(found_state, {key: state[key] for key in found_state})
                assert all(values.any() for values in found_state.values())


def run_a(to, folder):
    kept["model"] = model = shard(Model(), "row_wise", fused_params=FLAG)
    kept["stream"] = stream = trainer_hooks.attach(model, **to, every_steps=10)
    optimizer = dense_optimizer(model)
    train(model, optimizer, range(50))
    checkpoint.save(model.state_dict(), checkpoint_id=folder)
    train(model, optimizer, range(50, 100))
    wait_until(lambda: stream.stats().run_step == 100)
    return stream.run


def run_b(to, folder, **options):
    model = shard(Model(), "column_wise", fused_params=FLAG)
    with trainer_hooks.attach(model, **to, **options) as stream:
        state = model.state_dict()
        checkpoint.load(state, checkpoint_id=folder)
        model.load_state_dict(state)
        stream.set_step(50)
        train(model, dense_optimizer(model), range(1000, 1003))
        return stream.run, flush_and_compare(stream, model)


def write_late():
    train(kept["model"], dense_optimizer(kept["model"]), range(100, 103))
    with pytest.raises(errors.FencedError):
        kept.pop("stream").close()


def test_a_run_from_an_older_checkpoint_replaces_a_killed_one(ranks, start_server, tmp_path):
    server = start_server("--lease-seconds", "2")
    to = {"address": server.address}
    with RankPool(2) as doomed:
        first, _ = doomed.run(run_a, to, tmp_path / "checkpoint")
        doomed.kill()
    (second, expected), _ = ranks.run(run_b, to, tmp_path / "checkpoint")
    with Client(server.address) as client:
        assert_server_has(client, expected)
        assert (client.progress().run, client.progress().step) == (second, 53)
    assert first != second


def test_a_late_write_from_the_replaced_run_is_refused(ranks, to, client, tmp_path):
    with RankPool(2) as zombie:
        zombie.run(run_a, to, tmp_path)
        (_, expected), _ = ranks.run(run_b, to, tmp_path, takeover=True)
        zombie.run(write_late)
    assert_server_has(client, expected)
    assert client.progress().step == 53


def install_and_restore(to):
    with installed(**to, interval=0.01, takeover=True):
        model = shard(Model(), "column_wise", fused_params=FLAG)
        with torch.no_grad():
            model(batch(0))
        assert trainer_hooks.restore(model) == 5
        with trainer_hooks.attach(model) as stream:
            assert stream.verify().ok
            assert not stream.started  # so it has no thread that could yet send


def test_a_job_that_builds_and_restores_leaves_the_server_unchanged(ranks, to, client):
    expected, _ = ranks.run(stream_a_model, to)[0]
    before = client.tables()
    ranks.run(install_and_restore, to)
    assert client.tables() == before
    assert_server_has(client, expected)


def resume_and_compare(to, sharding, kernel, fused_params):
    def build():
        model = shard(Model(), sharding, kernel, fused_params)
        parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
        adam = KeyedOptimizerWrapper(parameters, lambda p: torch.optim.Adam(p, lr=0.05))
        return model, CombinedOptimizer([model.fused_optimizer, adam])

    (first, optimizer), (second, fresh) = build(), build()
    with trainer_hooks.attach(first, **to, optimizers=[optimizer]) as stream:
        train(first, optimizer, range(4))
        flush_and_compare(stream, first)
        assert stream.verify().ok
    assert trainer_hooks.restore(second, **to, optimizers=[fresh]) == 4
    train(first, optimizer, range(4, 8))
    train(second, fresh, range(4, 8))
    assert_same_bits(whole(second.state_dict()), whole(first.state_dict()))


@pytest.mark.parametrize(
    ("sharding", "kernel", "fused_params"),
    [
        ({"a": "row_wise", "b": "data_parallel"}, "fused", ADAGRAD),
        ("column_wise", "fused", ROWWISE_ADAGRAD),
        ({"a": "column_wise", "b": "table_wise"}, "dense", {}),
    ],
    ids=["adagrad", "rowwise-adagrad", "dense-adam"],
)
def test_training_resumed_from_a_flush_continues_bit_for_bit(
    ranks, to, sharding, kernel, fused_params
):
    ranks.run(resume_and_compare, to, sharding, kernel, fused_params)


def stop_at_different_steps(to):
    model = shard(Model(), "row_wise")
    with trainer_hooks.attach(model, **to) as stream:
        train(model, dense_optimizer(model), range(2))
        stream.set_step(2 + dist.get_rank())
        with pytest.raises(errors.ConflictError, match=r"steps \[2, 3\]"):
            stream.snapshot("uneven")
    dist.barrier()
    with pytest.raises(errors.NotReadyError, match="different steps"):
        trainer_hooks.restore(model, **to)
    return trainer_hooks.restore(model, **to, accept_unsettled=True)


def test_ranks_at_different_steps_give_no_snapshot_and_no_restore(ranks, to, client):
    assert ranks.run(stop_at_different_steps, to) == [2, 2]
    assert client.snapshots() == []


def snapshot_and_train_on(to):
    model = shard(Model(), "column_wise")
    with trainer_hooks.attach(model, **to, every_steps=1) as stream:
        train(model, dense_optimizer(model), range(3))
        assert stream.snapshot("three") == 3
        saved = whole(model.state_dict())
        with pytest.raises(errors.ConflictError, match="three"):
            stream.snapshot("three")
        train(model, dense_optimizer(model), range(3, 6))
    return saved


def test_a_snapshot_holds_one_step_of_all_ranks(ranks, to, client):
    saved, _ = ranks.run(snapshot_and_train_on, to)
    (snapshot,) = client.snapshots()
    assert (snapshot.progress.step, snapshot.progress.settled) == (3, True)
    assert_same_bits(stored_state(client, snapshot="three"), saved)
    step, restored, _ = ranks.run(restore_a_model, to, "row_wise", snapshot="three")[0]
    assert step == 3
    assert_same_bits(restored, saved)


def restore_with_a_row_missing(to):
    model = shard(Model(), "row_wise")
    before = whole(model.state_dict())
    with pytest.raises(errors.NotFoundError, match=r"1 of the 50 rows of '.*\.a'"):
        trainer_hooks.restore(model, **to, accept_unsettled=True)
    assert_same_bits(whole(model.state_dict()), before)


def test_a_row_that_one_rank_lacks_leaves_every_rank_untouched(ranks, to, client):
    ranks.run(stream_a_model, to)
    with client.writer() as writer:
        writer.delete("sparse.embedding_bags.a", [100])
    ranks.run(restore_with_a_row_missing, to)
