"""A replica that is slow, killed or away, a server that is down or replaced, and a bad update."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import serving_hooks
import trainer_hooks
from ps_client import Client, errors
from tests.support.followers import SMALL_LOG, out_of_reach, overrun_the_log
from tests.support.inference import (
    DIM,
    change_rows,
    configs,
    dlrm,
    every_row,
    freshly_quantized,
    outputs,
    publish,
    quantized,
    sharded,
    table_name,
)
from tests.support.servers import wait_until

pytestmark = pytest.mark.torchrec


def agrees(model, state):
    return torch.equal(outputs(model), outputs(freshly_quantized(state)))


def test_it_serves_while_the_server_is_down_and_then_catches_up_without_a_copy(server):
    state, model, late_model = dlrm().state_dict(), sharded(), quantized(dlrm())
    with Client(server.address) as client, client.writer() as writer:
        publish(writer, state, 1)
        with serving_hooks.follow(model, server.address) as replica:
            replica.wait_for_step(1)
            server.kill()
            wait_until(lambda: not replica.stats().connected and replica.stats().errors)
            wait_until(lambda: server.address in replica.stats().last_error)
            assert replica.ready
            assert agrees(model, state)
            with serving_hooks.follow(late_model, server.address) as started_meanwhile:
                with pytest.raises(TimeoutError, match=f"cannot reach .*{server.address}"):
                    started_meanwhile.wait_until_ready(0.01)
                server.start()
                change_rows(writer, state, 2, deletes=2)
                replica.wait_for_step(2, timeout=60)
                started_meanwhile.wait_for_step(2, timeout=60)
            assert replica.stats().table_copies == len(state)
    assert agrees(model, state)
    assert agrees(late_model, state)


def test_a_slow_replica_holds_up_no_writer_and_ends_exact(client):
    state, model = dlrm().state_dict(), sharded()
    with client.writer() as writer:
        publish(writer, state, 1)
        with serving_hooks.follow(model, client.address, model_name=client.model) as replica:
            replica.wait_for_step(1)
            with replica.paused():
                for step in range(2, 60):
                    change_rows(writer, state, step, count=200, deletes=1)
                assert replica.step == 1
            replica.wait_for_step(59)
    assert agrees(model, state)


@pytest.mark.parametrize(
    ("rewrites", "copies", "deletes"),
    [(1, 1, 3), (200, 2, 0)],
    ids=["within the changed ids", "past them too"],
)
@pytest.mark.slow
@pytest.mark.thorough
def test_replicas_that_were_away_past_the_log_drop_the_rows_deleted_meanwhile(
    start_server, rewrites, copies, deletes
):
    server = start_server(*SMALL_LOG, "--changes-size=64KiB")
    state, model = dlrm().state_dict(), sharded(sharding="row_wise")
    cached = dlrm(collection=serving_hooks.CachedEmbeddingBagCollection(configs(), 999, timeout=30))
    with Client(server.address) as client, client.writer() as writer:
        publish(writer, state, 1)
    with (
        serving_hooks.follow(model, server.address) as replica,
        serving_hooks.follow(cached, server.address) as cache,
    ):
        cache.wait_for_step(1)
        replica.wait_for_step(1)
        assert agrees(cached, state)
        with out_of_reach(server) as client, client.writer() as writer:
            for _ in range(rewrites):
                change_rows(writer, state, 2, count=200, deletes=3)
            overrun_the_log(client)
        for follower in (replica, cache):
            follower.wait_for_step(2, timeout=60)
            stats = follower.stats()
            assert stats.table_copies == copies * len(state)
            assert stats.rows_deleted == deletes * len(configs())
        assert agrees(model, state)
        assert agrees(cached, state)


_REPLICA = """
import sys, torch, serving_hooks
from safetensors.torch import load_file, save_file
address, model_name, path = sys.argv[1:]
model = torch.nn.ModuleDict({"words": torch.nn.Embedding(100, 4)})
model.load_state_dict(load_file(path))
serving_hooks.follow(model, address, model_name=model_name).wait_for_step(1, timeout=120)
save_file(model.state_dict(), path + ".out")
print("serving", flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_a_killed_replica_restarts_from_an_old_checkpoint_and_drops_deleted_rows(client, tmp_path):
    path, rows = tmp_path / "checkpoint", torch.rand(100, 4)
    save_file({"words.weight": torch.ones(100, 4)}, path)
    client.create_table("words", 4, num_rows=100)
    with client.writer() as writer:
        writer.put("words", np.arange(100), rows, 1)
        writer.flush()
        command = [sys.executable, "-c", _REPLICA, client.address, client.model, path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline() == b"serving\n"
            finally:
                process.kill()
        rows[:10], rows[10:20] = 0, 5
        writer.delete("words", np.arange(10), 2)
        writer.put("words", np.arange(10, 20), rows[10:20], 2)

    model = nn.ModuleDict({"words": nn.Embedding(100, 4)})
    model.load_state_dict(load_file(f"{path}.out"))
    assert model["words"].weight.all()
    with serving_hooks.follow(model, client.address, model_name=client.model) as replica:
        replica.wait_for_step(2)
    assert torch.equal(model["words"].weight, rows)


def test_an_empty_replacement_server_never_empties_a_replica(server):
    source, model = dlrm(), sharded()
    with Client(server.address) as client, client.writer() as writer:
        publish(writer, source.state_dict(), 1)
        schemas = [table.schema for table in client.tables()]
    with serving_hooks.follow(model, server.address) as replica:
        replica.wait_for_step(1)
        server.wipe()
        server.start()
        # The worst case: the tables exist again, and all but one of their rows are missing.
        with Client(server.address) as client, client.writer() as writer:
            for schema in schemas:
                writer.declare(schema)
                writer.delete(schema.name, [], 2)
            source.state_dict()[table_name("user") + ".weight"][0] = 3
            writer.put(table_name("user"), [0], np.full((1, DIM), 3, np.float32), 2)
        replica.wait_for_step(2, timeout=60)
        assert agrees(model, source.state_dict())

        source = dlrm()
        with trainer_hooks.attach(source, server.address) as stream:
            stream.flush()
        wait_until(lambda: agrees(model, source.state_dict()))


def test_nan_never_reaches_a_replica_and_a_rollback_restores_it(client):
    source, model = dlrm(), sharded()
    optimizer = torch.optim.SGD(source.parameters(), lr=0.1)

    def train(factor):
        optimizer.zero_grad()
        dense, sparse = every_row()
        (source(dense, sparse).mean() + factor * source.sparse_arch(sparse).mean()).backward()
        optimizer.step()

    stream = trainer_hooks.attach(source, client.address, model_name=client.model)
    train(1.0)
    stream.snapshot("good")
    good = {key: value.clone() for key, value in source.state_dict().items()}
    with serving_hooks.follow(model, client.address, model_name=client.model) as replica:
        train(50.0)
        stream.flush()
        replica.wait_for_step(2)
        assert agrees(model, source.state_dict())
        assert not agrees(model, good)

        last_good = model.module.sparse_arch(every_row()[1])
        train(float("nan"))
        with pytest.raises(errors.NonFiniteError):
            stream.flush()
        replica.wait_for_step(3)
        assert torch.equal(model.module.sparse_arch(every_row()[1]), last_good)
        assert outputs(model).isfinite().all()

        client.rollback("good")
        replica.wait_for_step(1)
        assert (replica.step, replica.stats().run) == (1, "snapshot:good")
        assert agrees(model, good)
    with pytest.raises((errors.FencedError, errors.NonFiniteError)):
        stream.close()


def test_each_shards_copy_drops_only_that_shards_missing_rows(shared_fleet, model_name):
    state, model, address = dlrm().state_dict(), quantized(dlrm()), shared_fleet[1].address
    with Client(address, model_name) as client, client.writer() as writer:
        publish(writer, state, 1)
        change_rows(writer, state, 2, deletes=3)
    with serving_hooks.follow(model, address, model_name=model_name) as replica:
        replica.wait_for_step(2)
        assert replica.stats().table_copies == 3 * len(state)
    assert agrees(model, state)
