"""Where `resume` goes on from, when more has happened than a kill."""

from contextlib import suppress

import numpy as np
import pytest
import torch

import trainer_hooks
from ps_client import TableSchema, errors

pytestmark = pytest.mark.slow

IDS = np.arange(20)


class Job:
    def __init__(self, client, start=trainer_hooks.resume, **options):
        tables = {name: torch.nn.Embedding(20, 2) for name in ("item", "user")}
        self.net = torch.nn.ModuleDict(tables)
        self.optimizer = torch.optim.Adagrad(self.net.parameters(), lr=0.1)
        self.decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.stream = start(
            self.net,
            client.address,
            model_name=client.model,
            optimizers=[self.optimizer],
            stateful={"decay": self.decay},
            takeover=True,
            **options,
        )

    def train_to(self, step):
        for _ in self.stream.steps(step):
            self.optimizer.zero_grad()
            (self.net.item.weight.sum() * self.net.user(torch.arange(20)).sum()).backward()
            self.optimizer.step()
            self.decay.step()
        self.stream.flush()
        return self

    def rows(self, table):
        return self.net[table].weight.detach().numpy().copy()

    def crash(self):
        """Leave rows on the server that are of no finished step."""
        with suppress(KeyError), self.stream:
            self.net.user(torch.arange(20)).sum().backward()
            self.optimizer.step()
            raise KeyError


def killed_after_a_snapshot(client):
    """At step 4, with a snapshot of step 2. Gives the users' rows in that."""
    job = Job(client).train_to(2)
    job.stream.async_snapshot().result(60)
    saved = job.rows("user")
    job.train_to(4).crash()
    return saved


def replace_items(client, *, finish=True):
    with client.writer(takeover=True) as writer:
        writer.declare(TableSchema("item", 2, num_rows=20, state_key="item.weight"), replace=True)
        writer.put("item", IDS, np.full((20, 2), 7, np.float32))
        if finish:
            writer.end_replace("item")


def test_starting_at_step_0_is_a_warning_and_must_exist_forbids_it(client, caplog):
    with pytest.raises(errors.NotFoundError, match="does not exist"):
        Job(client, must_exist=True)
    assert client.tables() == []
    with Job(client).stream as stream:
        assert stream.step == 0
    assert ["starts at step 0" in each.message for each in caplog.records] == [True]


def test_an_import_after_a_clean_end_keeps_the_trainers_step_and_state(any_client):
    with (first := Job(any_client).train_to(3)).stream:
        pass
    replace_items(any_client)
    assert any_client.create_snapshot("imported").progress.step == 3
    with (job := Job(any_client)).stream:
        assert (job.stream.step, job.decay.last_epoch) == (3, 3)
        assert (job.rows("item") == 7).all()
        assert np.array_equal(job.rows("user"), first.rows("user"))


def test_an_import_after_a_kill_is_laid_over_the_snapshot_and_outlasts_another_kill(any_client):
    users = killed_after_a_snapshot(any_client)
    replace_items(any_client)
    for _ in range(2):
        job = Job(any_client)
        assert (job.stream.step, job.decay.last_epoch) == (2, 2)
        assert (job.rows("item") == 7).all()
        assert np.array_equal(job.rows("user"), users)
        job.train_to(3).crash()


def test_an_import_that_was_cut_short_is_refused(client):
    killed_after_a_snapshot(client)
    replace_items(client, finish=False)
    with pytest.raises(errors.NotReadyError, match=r"'item' .* cut short.*rollback step-2"):
        Job(client)


def test_a_dropped_table_does_not_come_back_from_the_snapshot(client):
    killed_after_a_snapshot(client)
    client.drop_table("item")
    with pytest.raises(errors.NotFoundError, match="which dropped 'item'"):
        Job(client)


def test_resume_does_not_cross_into_the_lineage_that_another_job_replaced(any_client):
    with (first := Job(any_client).train_to(3)).stream:
        pass
    (intruder := Job(any_client, trainer_hooks.attach).train_to(1)).crash()
    before = f"before-{intruder.stream.run}"
    with pytest.raises(errors.NotReadyError, match=f"started afresh.*rollback {before}"):
        Job(any_client)
    any_client.rollback(before)
    with (job := Job(any_client)).stream:
        assert (job.stream.step, job.decay.last_epoch) == (3, 3)
        assert np.array_equal(job.rows("item"), first.rows("item"))


def test_jobs_that_take_no_snapshots_leave_a_bounded_number(client):
    for steps in (1, 9, 2, 3, 4, 5, 6):
        with Job(client, trainer_hooks.attach).train_to(steps).stream:
            pass
    assert [each.progress.step for each in client.snapshots()] == [9, 3, 4, 5]


def test_a_job_restored_from_an_older_snapshot_abandons_the_later_ones(client):
    job = Job(client)
    with job.stream:
        good, _ = (job.train_to(n).stream.async_snapshot().result(60).name for n in (1, 2))

    def restore_and_attach(net, address, **options):
        trainer_hooks.restore(net, address, model_name=client.model, snapshot=good)
        return trainer_hooks.attach(net, address, **options)

    with Job(client, restore_and_attach).stream as stream:
        stream.flush()
    assert client.labels()["latest"].snapshot == good
    assert [each.progress.step for each in client.snapshots() if each.abandoned] == [2]
