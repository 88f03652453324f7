"""`on_update`, tables that grow, rows that overflow, and forks."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import serving_hooks
from ps_client import TableSchema, errors
from tests.support import inference
from tests.support.followers import follow
from tests.support.inference import DIM, dlrm, publish, quantized, table_name

pytestmark = pytest.mark.torchrec


@pytest.fixture
def writer(client):
    with client.writer() as writer:
        writer.declare(TableSchema("words", 2, num_rows=6))
        put(writer, range(4), 1)
        yield writer


def put(writer, ids, step):
    writer.put("words", list(ids), np.full((len(ids), 2), step, np.float32), step)
    writer.flush()


def words(rows=6):
    return nn.ModuleDict({"words": nn.Embedding(rows, 2)})


def test_on_update_is_enough_to_keep_a_copy_of_a_table(client, writer):
    model, kept = words(), dict.fromkeys(range(6), "from a checkpoint")

    def on_update(update):
        assert update.table == "words"
        values = model["words"](torch.tensor(update.ids))[:, 0]
        kept.update(zip(update.ids.tolist(), values.tolist(), strict=True))
        for row_id in update.deleted.tolist():
            del kept[row_id]

    with follow(model, client, on_update=on_update) as replica:
        replica.wait_for_step(1)
        assert kept == {0: 1, 1: 1, 2: 1, 3: 1}
        writer.delete("words", [0], 2)
        put(writer, [5, 1, 5], 2)
        replica.wait_for_step(2)
        assert (kept, replica.stats().errors) == ({1: 2, 2: 1, 3: 1, 5: 2}, 0)


def test_on_update_hears_that_all_of_a_cached_table_may_have_changed(client, writer):
    heard = []
    bag = serving_hooks.CachedEmbeddingBag(2, 10, table="words")
    with follow(bag, client, on_update=heard.append) as replica:
        replica.wait_for_step(1)
        put(writer, [2], 2)
        replica.wait_for_step(2)
    assert [(each.whole_table, each.ids.tolist()) for each in heard] == [(True, []), (False, [2])]


def test_an_on_update_that_raises_is_counted_and_following_goes_on(client, writer):
    with follow(model := words(), client, on_update=lambda _: 1 / 0) as replica:
        put(writer, [0], 2)
        replica.wait_for_step(2)
        assert "on_update raised ZeroDivisionError" in replica.stats().last_error
    assert model["words"].weight[0, 0] == 2


def test_a_table_that_grows_is_followed_as_far_as_the_model_goes(client, writer):
    heard = []
    with follow(model := words(), client, on_update=heard.append) as replica:
        replica.wait_for_step(1)
        writer.declare(TableSchema("words", 2, num_rows=9))
        writer.delete("words", [8], 2)
        put(writer, [5, 6, 7], 2)
        replica.wait_for_step(2)
        stats = replica.stats()
    assert model["words"].weight[:, 0].tolist() == [1, 1, 1, 1, 0, 2]
    assert (stats.rows_skipped, stats.failed, heard[-1].ids.tolist()) == (2, False, [5])
    assert "has grown past the model's 6 rows" in stats.last_error
    # At the start it is more likely another model, whose ids would mean other rows.
    with pytest.raises(errors.ConflictError, match=r"\(6, 2\) in the model and \(9, 2\)"):
        follow(words(), client)


@pytest.mark.parametrize(
    ("build", "served"),
    [
        (lambda: quantized(dlrm()), 0),
        (lambda: quantized(dlrm(), per_table_weight_dtype={"user": torch.quint4x2}), 0),
        (lambda: quantized(dlrm(), torch.float16), -65504),
        (lambda: dlrm().half(), -65504),
        (
            lambda: dlrm(
                collection=serving_hooks.CachedEmbeddingBagCollection(
                    inference.configs(), 999, timeout=30
                )
            ),
            0,
        ),
    ],
)
def test_a_row_that_overflows_is_counted_and_never_nan(client, build, served):
    state, model = dlrm().state_dict(), build()
    state[table_name("user") + ".weight"][7] = torch.linspace(-7e4, 1, DIM)
    with client.writer() as writer:
        publish(writer, state, 1)
    with follow(model, client) as replica:
        replica.wait_for_step(1)
        pooled = model.sparse_arch(inference.every_row()[1])
        assert (pooled[7, 0, 0].item(), replica.stats().rows_overflowed) == (served, 1)
        assert pooled.isfinite().all()
        assert "too large for" in replica.stats().last_error


_PRELOADED = """
import os, signal, sys, threading, torch, serving_hooks
model = torch.nn.ModuleDict({
    "words": torch.nn.Embedding(6, 2),
    "bag": serving_hooks.CachedEmbeddingBag(2, 9, table="words", strict=False),
})
replica = serving_hooks.follow(model, sys.argv[1], model_name=sys.argv[2])
replica.wait_for_step(1, timeout=120)

def update_without_end():
    while True:
        with replica._gate.exclusive():
            model["words"].weight.data[0] = 0
            os.sched_yield()
            model["words"].weight.data[0] = 1

threading.Thread(target=update_without_end, daemon=True).start()
for _ in range(5):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            model["words"](torch.tensor([0]))
        except Exception as error:
            print(error is replica.error, end=" ")
        replica.close()
        model["bag"](torch.tensor([[1]]))
        value = model["words"](torch.tensor([0])).sum().item()
        print(value, replica.ready, replica.stats().failed, "post_fork" in str(replica.error))
        sys.stdout.flush()
        os._exit(0)
    os.waitpid(child, 0)
print(replica.ready, replica.error, flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_a_forked_worker_serves_its_stale_model_only_after_closing_the_replica(client, writer):
    command = [sys.executable, "-c", _PRELOADED, client.address, client.model]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.stdout.splitlines() == ["True 2.0 False True True"] * 5 + ["True None"], done.stderr
