"""Text keys, when a lone server is wiped under a job, which can refill only the rows."""

import pytest
import torch
from torch import nn

import trainer_hooks
from ps_client import Client, errors
from tests.support.inspecting import Inspector

pytestmark = pytest.mark.slow

IDS, KEYS = [1, 2], ["tea", "milk"]
LOST = r"lost text keys of table 'item'.*`ps-inspect recover`"


class Job:
    def __init__(self, client, stream, model, url):
        self.client, self._stream, self._model, self.url = client, stream, model, url

    def train(self, *, back_up=True):
        """Take one step and a snapshot, with a backup that keeps as little as it may."""
        self._model["item"](torch.tensor(IDS)).sum().backward()
        self._stream.end_step()
        self._stream.flush()
        self._stream.async_snapshot().result(60)
        if back_up:
            Inspector(self.client).text("backup", self.url, "--keep", 1, "--keep-hours", 0)

    def outlast_a_wipe(self, server):
        server.wipe()
        server.start()
        self._stream.flush()


@pytest.fixture
def job(server, tmp_path):
    """Its keys are set while it runs, and are in its backup."""
    model = nn.ModuleDict({"item": nn.Embedding(8, 4)})
    with Client(server.address) as client, trainer_hooks.attach(model, server.address) as stream:
        job = Job(client, stream, model, tmp_path / "backup")
        job.train(back_up=False)
        client.set_keys("item", IDS, KEYS)
        job.train()
        yield job


def test_every_use_of_the_keys_names_their_loss(job, server):
    job.outlast_a_wipe(server)
    with pytest.raises(errors.NotReadyError, match=LOST):
        job.client.set_keys("item", [3], ["sugar"])
    job.train()
    for version in ({}, {"label": "latest"}):
        with pytest.raises(errors.NotReadyError, match=LOST):
            job.client.get_keys("item", IDS, **version)
        with pytest.raises(errors.NotReadyError, match=LOST):
            job.client.get("item", keys=KEYS, **version)


@pytest.mark.parametrize("backup_lags", [False, True])
def test_recover_brings_the_keys_back_after_later_backups(job, server, backup_lags):
    if backup_lags:
        job.train(back_up=False)
    job.outlast_a_wipe(server)
    for _ in range(3):
        job.train()
    Inspector(job.client).text("recover", job.url)
    job.train()
    assert job.client.get_keys("item", IDS, label="latest") == KEYS


def test_keys_that_were_dropped_are_not_missed(job, server):
    job.client.drop_table("item#keys")
    job.train()
    job.outlast_a_wipe(server)
    assert job.client.get_keys("item", IDS) == [None, None]
