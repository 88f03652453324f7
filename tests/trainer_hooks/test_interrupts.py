"""An interrupt at any line leaves tables, marks and holds right, or makes the next call raise."""

import linecache
import signal
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import trainer_hooks
from ps_core.errors import PSError
from tests.support.servers import wait_until
from tests.support.ssd import VOCABULARY, as_dict, contents, draw, ids_at, in_memory, on_server
from trainer_hooks import EmbeddingKVDB, SSDEmbeddingBags, SSDTable, load_tables, save_tables

pytestmark = pytest.mark.slow

ROOT = Path(trainer_hooks.__file__).parents[1]
TRACED = tuple(str(ROOT / p) for p in ("trainer_hooks", "ps_client/dirty", "ps_client/exits"))


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def exception():
    """As a debugger or `PyThreadState_SetAsyncExc` raises one, past any signal handler."""
    raise KeyboardInterrupt


def trace(action, visit):
    exiting = set()

    def on_line(frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "line":
            # A `with` line comes again as its block ends, where Python runs no signal handler.
            if (frame, place) in exiting:
                exiting.remove((frame, place))
                return on_line
            if linecache.getline(*place).lstrip().startswith("with "):
                exiting.add((frame, place))
            visit(place)
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(TRACED) else None)
    try:
        action()
    finally:
        sys.settrace(None)
        exiting.clear()


def at_each_line(action, interrupt, at_least):
    """Interrupt `action` once at each line that it runs, and yield after each."""
    done, rounds_without = set(), 0
    while rounds_without < 4:  # some lines run only in some steps
        hit, kept = [], None

        def visit(place, hit=hit):
            if not hit and place not in done:
                hit.append(place)
                interrupt()

        try:
            trace(action, visit)
        except KeyboardInterrupt as error:
            kept = error  # with its frames, as a prompt keeps them
        assert bool(kept) == bool(hit), f"the interrupt at {hit} was lost"
        done.update(hit)
        rounds_without = 0 if hit else rounds_without + 1
        yield hit
    assert len(done) >= at_least


@pytest.fixture(autouse=True)
def default_sigint():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.thorough
def test_marks_and_holds_of_fused_and_plain_tables(to, client):
    fused = in_memory([SSDTable("fused", 4, 1)], table_names=["rows"])
    plain = nn.Embedding(len(VOCABULARY), 4, sparse=True)
    model = nn.ModuleDict({"fused": fused, "plain": plain, "top": nn.Linear(4, 1)})
    optimizer = torch.optim.SGD([plain.weight, *model["top"].parameters()], lr=0.01)
    seeds = count()

    def step():
        positions, offsets = draw(next(seeds), 1)
        optimizer.zero_grad()
        model["top"](fused(positions, offsets) + plain(positions).sum(0)).sin().sum().backward()
        optimizer.step()

    def assert_exact(place):
        for name, rows in [
            ("fused.rows", *fused.split_embedding_weights()),
            ("plain", plain.weight),
        ]:
            assert client.get(name, range(len(rows))).rows.tolist() == rows.tolist(), place
        assert client.get("top.bias", [0]).rows.ravel().tolist() == model["top"].bias.tolist()

    with trainer_hooks.attach(model, **to, every_steps=1, dense_interval=0) as stream:
        step()
        for place in at_each_line(lambda: (step(), stream.flush()), exception, at_least=150):
            before = stream.step
            step()
            assert stream.step == before + 1, place
            # With no flush, which would drop a hold that is left over.
            wait_until(lambda: stream.stats().run_step == stream.step)
            assert_exact(place)


@pytest.mark.parametrize("interrupt", [ctrl_c, exception])
@pytest.mark.thorough
def test_ssd_tables_that_evict_admit_expire_and_prefetch(to, client, tmp_path, interrupt):
    table = SSDTable("user", 4, 24, admit_after=2, expire_steps=6, init_range=(0, 0))
    options = {"enable_raw_embedding_streaming": True, "interval": 600, "takeover": True} | to
    seeds, folders, refusals = count(), count(), 0

    def open_bags():
        bags = SSDEmbeddingBags(
            [table], tmp_path / str(next(folders)), expire_every=1, learning_rate=1, **options
        )
        for _ in range(8):
            step(bags)
        return bags

    def step(bags):
        positions, offsets = draw(next(seeds), 1, bags=4)
        bags.prefetch(ids_at(positions), offsets)
        bags(ids_at(positions), offsets).sum().backward()

    def step_and_flush():
        step(bags)
        bags.flush()

    bags = open_bags()
    for place in at_each_line(step_and_flush, interrupt, at_least=350):
        try:
            bags.stream.flush(10)
            rows = contents(bags)
        except PSError as error:
            assert interrupt is exception and "interrupted" in str(error), place
            refusals += 1
            with pytest.raises(PSError, match="interrupted"):
                step(bags)
            with pytest.raises(PSError, match="interrupted"):
                bags.close()
            bags = open_bags()
            continue
        assert on_server(client) == {"user": {i: row[:1] for i, row in rows["user"].items()}}, place
        assert bags.count("user") == len(rows["user"]), place
        positions = torch.arange(12)  # the frequent ids, as a lookup sees them
        with torch.no_grad():
            looked_up = bags(ids_at(positions), torch.arange(13))
        assert looked_up.tolist() == bags.get("user", ids_at(positions)).rows.tolist(), place
        step(bags)  # so that unsent rows wait when the next interrupt comes
    bags.close()
    assert bool(refusals) == (interrupt is exception)


@pytest.mark.thorough
def test_loading_ssd_tables(to, client, tmp_path):
    def touch(row):
        bags(torch.tensor([row]), torch.arange(2)).sum().backward()

    options = {"enable_raw_embedding_streaming": True, "interval": 600} | to
    with SSDEmbeddingBags([SSDTable("user", 4, 4)], tmp_path / "kvdb", **options) as bags:
        touch(1)
        save_tables(bags, saved := tmp_path / "saved")
        for place in at_each_line(lambda: load_tables(bags, saved), exception, at_least=100):
            try:
                contents(bags)
            except PSError:
                load_tables(bags, saved)
            bags.stream.flush()
            assert on_server(client) == contents(bags), place
            touch(2)
            bags.stream.flush()


def test_a_kvdb(to, client, tmp_path):
    values, ids = count(), np.arange(8)
    options = {"enable_raw_embedding_streaming": True, "interval": 600} | to
    with EmbeddingKVDB(tmp_path, ["user"], table_dims=2, **options) as db:

        def change():
            value = next(values)
            db.set(ids[value % 2 :: 2], np.full((4, 2), value, np.float32), table="user")
            db.delete([value % 8], table="user")
            db.flush()

        for place in at_each_line(change, exception, at_least=100):
            db.stream.flush()
            mine = db.get(ids, table="user")
            expected = {int(i): (mine.rows[i].tobytes(),) for i in ids[mine.found]}
            assert as_dict(client.scan("user")) == expected, place
