"""A real trainer on two real shards does things at random, and every answer is checked."""

import random
import shutil
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch

import trainer_hooks
from ps_client import Client, TableSchema, errors
from ps_client.snapshots.history import history_of
from tests.history.model import KEEP, ExpectedHistory, Refused, State
from tests.support.servers import make_fleet, start_all, wait_until

ROWS, TABLE = 40, "item"
ALL = np.arange(ROWS)

WITH_A_MOVABLE_CLOCK = """
import pathlib, runpy, sys, time
offset, real = pathlib.Path(sys.argv.pop(1)), time.time_ns
time.time_ns = lambda: real() + int(offset.readlink().name) * 10**9
time.time = lambda: time.time_ns() / 1e9
runpy.run_module("ps_server", run_name="__main__")
"""


class DoesNotApply(Exception):
    """A move has done nothing, because it makes no sense just now."""


class Killed(Exception):
    pass


class Walk:
    """Each move is a method."""

    def __init__(self, shards, clock, name, seed, monkeypatch):
        self.shards, self.clock, self.monkeypatch = shards, clock, monkeypatch
        self.client = Client(shards[0].address, name)
        self.random, self.expected = random.Random(seed), ExpectedHistory()
        self.numbers = np.random.default_rng(seed)
        self.stream = self.copy = None
        self.made = []

    # The job

    def launch(self, start):
        self.net = torch.nn.ModuleDict({TABLE: torch.nn.Embedding(ROWS, 2)})
        self.sgd = torch.optim.SGD(self.net.parameters(), lr=0.1)
        where = {"address": self.client.address, "model_name": self.client.model}
        options = {"optimizers": [self.sgd], "stateful": {}, "keep_snapshots": KEEP}
        self.stream = start(self.net, **where, **options, takeover=True)
        self.stream.flush()

    @property
    def state(self):
        return State(self.net[TABLE].weight.detach().numpy().copy(), self.stream.step)

    def backward(self):
        self.sgd.zero_grad()
        ids = torch.from_numpy(self.numbers.choice(ROWS, 8))
        (self.net[TABLE](ids) * self.numbers.normal()).sum().backward()

    def fresh_job(self):
        if self.stream:
            raise DoesNotApply
        self.launch(trainer_hooks.attach)
        self.expected.start_afresh(self.stream.run, self.state.weights)

    def resume(self):
        expected = self.expected
        if self.stream or not expected.live:
            raise DoesNotApply
        try:
            base, state = expected.resume_point()
        except Refused as refusal:
            with pytest.raises(errors.NotReadyError, match=str(refusal)):
                self.launch(trainer_hooks.resume)
            return
        known = {each.name for each in self.client.snapshots()}
        self.launch(trainer_hooks.resume)
        assert self.stream.step == state.step
        assert np.array_equal(self.state.weights, state.weights)
        if base:
            expected.go_back(base)
        expected.edits = []
        # What was resumed from must be in a snapshot before the run changes it.
        news = [each.name for each in self.client.snapshots() if each.name not in known]
        expected.write(state)
        for name in news:
            expected.save(name)
        assert np.array_equal(expected.newest().state.weights, state.weights)

    def train(self):
        if not self.stream:
            raise DoesNotApply
        for _ in range(self.random.randint(1, 4)):
            self.backward()
            self.sgd.step()
        self.stream.flush()
        self.expected.write(self.state)

    def snapshot(self):
        self.train()
        name = f"named-{len(self.made)}" if self.random.random() < 0.2 else None
        tags = {"move": len(self.made)}
        taken = self.stream.async_snapshot(name, tags=tags).result(60)
        self.expected.save(taken.name, named=bool(name))
        self.expected.head.tags = tags

    def stop(self):
        if not self.stream:
            raise DoesNotApply
        self.stream.close()
        self.stream = None

    def kill(self):
        """The server is left with rows of no finished step, as kill -9 leaves it."""
        self.train()
        with suppress(Killed), self.stream:
            self.backward()
            self.sgd.step()
            raise Killed
        self.expected.write(replace(self.state, settled=False))
        self.stream = None

    def rewind(self):
        if not self.stream or not (target := self.choose("whole")):
            raise DoesNotApply
        step = trainer_hooks.restore(self.net, snapshot=target.name, progress=False)
        self.stream.set_step(step)
        self.stream.flush()
        self.expected.go_back(target)

    # The operator

    def choose(self, quality):
        fit = [each for each in self.expected.saved if getattr(each, quality)]
        return self.random.choice(fit) if fit else None

    def rollback(self):
        if not (target := self.choose("whole")):
            raise DoesNotApply
        self.client.rollback(target.name)
        self.expected.go_back(target)
        with suppress(errors.FencedError, DoesNotApply):
            self.stop()
        self.stream = None

    def promote(self):
        if not (target := self.choose("complete")):
            raise DoesNotApply
        self.client.promote(target.name)
        self.expected.promotions.append((target, {0, 1}))

    def edit(self):
        expected = self.expected
        if self.stream or not expected.live or expected.lost is not None:
            raise DoesNotApply
        ids = ALL if self.random.random() < 0.5 else self.numbers.choice(ROWS, 5, replace=False)
        rows = self.numbers.random((len(ids), 2), np.float32)
        with self.client.writer(takeover=True) as writer:
            if ids is ALL:
                schema = TableSchema(TABLE, 2, num_rows=ROWS, state_key=f"{TABLE}.weight")
                writer.declare(schema, replace=True)
            writer.put(TABLE, ids, rows)
            if ids is ALL:
                writer.end_replace(TABLE)
        expected.edit(ids, rows)

    # The machines

    def step_clock(self):
        seconds = self.random.choice([-7200, -3600, 3600]) + int(self.clock.readlink().name)
        self.clock.with_name("next").symlink_to(str(seconds))
        self.clock.with_name("next").replace(self.clock)
        self.monkeypatch.setattr(time, "time_ns", lambda: int((time.time() + seconds) * 1e9))

    def may_fail(self):
        return not self.stream and self.expected.live and self.expected.lost is None

    def wipe_shard(self):
        if not self.may_fail():
            raise DoesNotApply
        index = self.random.randrange(2)
        self.shards[index].wipe()
        self.come_back(index, [], 0)

    def copy_shard(self):
        if not self.may_fail() or self.copy:
            raise DoesNotApply
        shard, expected = self.shards[index := self.random.randrange(2)], self.expected
        shard.kill()
        shutil.copytree(shard.data_dir, shard.data_dir.with_name("copy"))
        shard.start()
        self.note_what_has_expired()
        held = [each for each in expected.saved if index in each.shards]
        self.copy = index, held, len(expected.promotions), expected.writes

    def put_back_stale_shard(self):
        expected = self.expected
        if not self.may_fail() or not self.copy or self.copy[3] == expected.writes:
            raise DoesNotApply
        if expected.edits:  # of which the copy would have some, and lack others
            raise DoesNotApply
        (index, held, promotions, _), shard = self.copy, self.shards[self.copy[0]]
        shard.wipe()
        shard.data_dir.with_name("copy").rename(shard.data_dir)
        self.come_back(index, held, promotions)

    def come_back(self, index, snapshots, promotions):
        self.shards[index].start()
        for each in self.expected.saved:
            (each.shards.add if each in snapshots else each.shards.discard)(index)
        for _, shards in self.expected.promotions[promotions:]:
            shards.discard(index)
        self.expected.lost, self.copy = index, None
        shutil.rmtree(self.shards[index].data_dir.with_name("copy"), ignore_errors=True)

    # The checks

    def note_what_has_expired(self):
        listed = {each.name: each for each in self.client.snapshots()}
        assert {each.name for each in self.expected.preserved()} <= listed.keys()
        for each in self.expected.saved:
            if each.name not in listed:
                each.shards.clear()
        return listed

    def check(self):
        wait_until(self.listing_is_as_expected, 20)  # retention may be halfway through a snapshot
        expected, client = self.expected, self.client
        try:
            newest = expected.newest()
        except Refused as refusal:
            with pytest.raises(errors.NotReadyError, match=str(refusal)):
                client.get(TABLE, ALL, label="latest")
        else:
            assert ("latest" in client.labels()) == bool(newest)
            self.check_label("latest", newest)
        if expected.releases:
            assert client.labels()["production"].snapshot == expected.releases[-1].name
            self.check_label("production", expected.releases[-1])
        if expected.lost is not None:
            with pytest.raises(errors.NotReadyError, match="has lost history"):
                client.get(TABLE, ALL)
            (model,) = (each for each in client.models() if each.name == client.model)
            assert model.lost_shards == (expected.lost,)
        elif expected.live:
            assert np.array_equal(client.get(TABLE, ALL).rows, expected.live.weights)

    def listing_is_as_expected(self):
        listed, expected = self.note_what_has_expired(), self.expected
        if any(listed[each.name].complete < each.complete for each in expected.existing):
            return False
        assert set(listed) == {each.name for each in expected.existing}
        complete = [each for each in expected.existing if each.complete]
        assert [name for name in listed if listed[name].complete] == [s.name for s in complete]
        current = set(expected.ancestry(expected.head))
        for each in complete:
            found = listed[each.name]
            assert (found.whole, found.abandoned) == (each.whole, each not in current), each.name
            assert found.tags == each.tags
            assert not each.whole or found.progress.step == each.state.step
            parent = next(expected.ancestry(each.parent), None)
            if not parent or parent.complete:
                in_lineage = parent and parent.lineage == each.lineage
                assert found.parent == (parent.name if in_lineage else None), each.name
        return True

    def check_label(self, label, snapshot):
        if snapshot and snapshot.complete:
            got = self.client.get(TABLE, ALL, label=label)
            assert got.snapshot == snapshot.name
            assert np.array_equal(got.rows, snapshot.state.weights)


WEIGHTS = {
    "train": 1,
    "snapshot": 8,
    "stop": 2,
    "kill": 4,
    "resume": 7,
    "rewind": 2,
    "rollback": 2,
    "promote": 2,
    "edit": 4,
    "fresh_job": 3,
    "step_clock": 1,
    "wipe_shard": 1,
    "copy_shard": 2,
    "put_back_stale_shard": 3,
}


THOROUGH = [pytest.mark.slow, pytest.mark.thorough]


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=THOROUGH) for seed in (2, 3, 4))])
def test_every_answer_follows_from_the_history(seed, tmp_path, started, model_name, monkeypatch):
    (clock := tmp_path / "clock").symlink_to("0")
    shards = make_fleet(tmp_path, [1, 1], "--lease-seconds", 1, "--cache-size", "16MiB")
    for shard in shards:
        shard.launcher = ("-c", WITH_A_MOVABLE_CLOCK, str(clock))
    started.extend(shards)
    walk = Walk(start_all(shards), clock, model_name, seed, monkeypatch)
    with walk.client:
        try:
            while len(walk.made) < 60 or Counter(walk.made).keys() < WEIGHTS.keys():
                (move,) = walk.random.choices(list(WEIGHTS), WEIGHTS.values())
                with suppress(DoesNotApply):
                    getattr(walk, move)()
                    walk.made.append(move)
                    walk.check()
        except BaseException:
            history = history_of(walk.client)
            print(*walk.made, move, "\nhead:", history.head, "lost:", history.lost)
            for name, parts in history.parts.items():
                print(name, {at: (p.token[:4], p.parent[:4], p.order) for at, p in parts.items()})
            print([(s.name, s.shards) for s in walk.expected.ancestry(walk.expected.head)])
            raise
        finally:
            with suppress(errors.PSError, DoesNotApply):
                walk.stop()
