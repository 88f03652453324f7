"""A trainer that starts or rewinds while something is wrong with the shards."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch

import trainer_hooks
from ps_client import Client, errors
from ps_core.v1 import service_pb2 as rpc
from tests.support.raw import raw_change, raw_stub
from tests.support.servers import start_all, wait_until

ROWS = np.arange(40)


class Killed(Exception):
    """Ends a `with` block as an error does: the last rows go out, unsettled."""


class Job:
    def __init__(self, address, **options):
        self.net = torch.nn.ModuleDict({"item": torch.nn.Embedding(len(ROWS), 2)})
        self.sgd = torch.optim.SGD(self.net.parameters(), lr=0.1)
        self.options = {"address": address, "optimizers": [self.sgd], "stateful": {}, **options}

    def attach(self):
        return trainer_hooks.attach(self.net, **self.options)

    def resume(self):
        return trainer_hooks.resume(self.net, **self.options, takeover=True)

    def step(self):
        self.sgd.zero_grad()
        self.net["item"].weight.sum().backward()
        self.sgd.step()

    def save(self, stream):
        self.step()
        return stream.async_snapshot().result(60).name

    @property
    def weights(self):
        return self.net["item"].weight.detach().numpy().copy()


@pytest.mark.slow
def test_a_fresh_job_overwrites_no_finished_model_while_a_shard_is_away(start_fleet):
    shards = start_fleet([1, 1], "--cache-size", "16MiB")
    with (first := Job(shards[0].address)).attach():
        first.step()
    shards[1].kill()
    second = Job(shards[0].address)
    with pytest.raises(errors.FlushTimeoutError, match="shard 1"), second.attach() as stream:
        second.step()
        wait_until(lambda: stream.stats().errors)
        stream.close(0.1)
    shards[1].start()

    with (third := Job(shards[0].address)).resume() as stream:
        assert stream.step == 1 and np.array_equal(third.weights, first.weights)


@pytest.mark.slow
def test_a_rewind_that_all_shards_lose_is_told_to_them_again(start_fleet):
    shards = start_fleet([1, 1], "--cache-size", "16MiB")
    with Client(shards[0].address) as client, (job := Job(client.address)).attach() as stream:
        good, diverged = job.save(stream), job.save(stream)
        for shard in shards:
            shard.kill()
            shutil.copytree(shard.data_dir, f"{shard.data_dir}-copy")
        start_all(shards)
        stream.set_step(trainer_hooks.restore(job.net, snapshot=good, progress=False))
        stream.flush()
        for shard in shards:  # as after a power cut
            shard.wipe()
            shutil.move(f"{shard.data_dir}-copy", shard.data_dir)
        start_all(shards)
        stream.flush()

        assert [each.name for each in client.snapshots() if each.abandoned] == [diverged]
        assert client.labels()["latest"].snapshot == good


def folder_of(server, snapshot):
    manifests = server.data_dir.glob("snapshots/*/snapshot.json")
    return next(p.parent for p in manifests if json.loads(p.read_text())["name"] == snapshot)


def test_resume_passes_over_a_snapshot_that_it_finds_damaged(server, caplog):
    with suppress(Killed), (job := Job(server.address)).attach() as stream:
        _, weights, newest = job.save(stream), job.weights, job.save(stream)
        job.step()
        raise Killed
    (folder_of(server, newest) / "catalog").write_bytes(b"")

    with (job := Job(server.address)).resume() as stream:
        assert stream.step == 1 and np.array_equal(job.weights, weights)
    assert "is damaged" in caplog.text


def test_a_snapshot_is_listed_as_damaged_once_a_read_has_met_bad_rows(server):
    with Client(server.address) as client:
        client.create_table("t", 64)
        with client.writer() as writer:
            writer.put("t", np.arange(5000), np.random.default_rng(0).random((5000, 64), "f4"), 1)
        client.create_snapshot("s")
        largest = max(folder_of(server, "s").rglob("*.sst"), key=lambda path: path.stat().st_size)
        data = bytearray(largest.read_bytes())
        data[len(data) // 2] ^= 0xFF
        largest.unlink()  # the live rows share the file
        largest.write_bytes(data)

        with pytest.raises(errors.CorruptionError):
            list(client.scan("t", snapshot="s"))
        assert "is damaged" in client.snapshots()[0].damage


@pytest.mark.parametrize("killed", [False, True])
def test_resume_keeps_an_edit_that_one_call_made_on_one_shard(shared_fleet, model_name, killed):
    address = shared_fleet[0].address
    with suppress(Killed), (job := Job(address, model_name=model_name)).attach() as stream:
        _, expected = job.save(stream), job.weights
        if killed:
            job.step()
            raise Killed
    with Client(address, model_name) as client, raw_stub(address) as stub:
        ids = ROWS[client.placement().shard_of(ROWS) == 0][:1]
        expected[ids] = 7
        batch = rpc.Batch(changes=[raw_change("item", ids, expected[ids])])
        stub.SetEmbeddings(rpc.SetEmbeddingsRequest(hello={"model": model_name}, batch=batch))

    with (job := Job(address, model_name=model_name)).resume() as stream:
        assert stream.step == 1 and np.array_equal(job.weights, expected)
