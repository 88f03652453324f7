"""What streaming costs a trainer, with the server there and with it away."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import torch
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec

import trainer_hooks
from benchmarks import models, stores
from benchmarks.report import Figure, in_turns
from benchmarks.workload import CAPPED_ROWS, TABLES
from ps_client import Client


def _pin(pid: int, cores: set[int]) -> None:
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


@contextlib.contextmanager
def _on_one_core_each(server: int) -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    _pin(os.getpid(), {min(cores)})
    _pin(server, {max(cores)})
    try:
        yield
    finally:
        _pin(os.getpid(), cores)


def check_streamed(model: torch.nn.Module, client: Client, features: Any) -> None:
    """The rows of a step's ids are on the server as they are in `state_dict`."""
    for key, table in model.state_dict().items():
        name = key.removesuffix(".weight")
        if (feature := name.rpartition(".")[2]) in TABLES:
            ids = features[feature].values()
            assert np.array_equal(client.get(name, ids).rows, table.local_shards()[0].tensor[ids])


def _timed(step: Callable[[Any], None], count: int) -> float:
    return models.milliseconds_a_step(step, [models.fresh_features() for _ in range(count)])


def _streamed(
    model: torch.nn.Module, step: Callable[[Any], None], count: int, store: stores.Ours
) -> tuple[float, float]:
    """Milliseconds a step in the steady state, and those of CPU on other threads."""
    with trainer_hooks.attach(model, store.server.address, full_send=False) as stream:
        stream.flush()
        for _ in range(count // 4):  # so that as much spills into the timed steps as out of them
            step(models.fresh_features())
        elsewhere = time.process_time() - time.thread_time()
        wall = _timed(step, count)
        elsewhere = time.process_time() - time.thread_time() - elsewhere
        step(last := models.fresh_features())
    check_streamed(model, store.client, last)
    return wall, elsewhere * 1000 / count


def whole_step(repeats: int) -> Iterator[Figure]:
    model = models.sharded(models.dlrm())
    step, background = models.whole_step(model), []
    _timed(step, 3)

    def streaming() -> float:
        wall, elsewhere = _streamed(model, step, 8, store)
        background.append(elsewhere)
        return wall

    with stores.ours() as store, _on_one_core_each(store.server.process.pid):
        got = in_turns(2 * repeats, plain=lambda: _timed(step, 8), ours=streaming)
    plain = ("no streaming", got["plain"])
    yield Figure("Whole DLRM step, streaming", "ms", got["ours"], *plain, at_most=1.03)
    yield Figure("CPU of the streaming threads in that step", "ms", background, *plain)


def embedding_step(repeats: int) -> Iterator[Figure]:
    model, tracked = models.sharded(models.Bags()), models.sharded(models.Bags())
    tracker = ModelDeltaTrackerTrec(tracked)  # which tracks ids only, by default
    step, tracked_step = models.embedding_step(model), models.embedding_step(tracked)
    fetched_at = 0.0

    def step_with_tracker(features: Any) -> None:
        nonlocal fetched_at
        tracker.step()
        tracked_step(features)
        if time.monotonic() - fetched_at > 1:  # as often as the stream sends
            fetched_at = time.monotonic()
            assert tracker.get_unique_ids()

    _timed(step, 20), _timed(step_with_tracker, 20)
    with stores.ours() as store:
        got = in_turns(
            repeats,
            plain=lambda: _timed(step, 120),
            ours=lambda: _streamed(model, step, 120, store)[0],
            tracker=lambda: _timed(step_with_tracker, 120),
        )
    plain = ("no streaming", got["plain"])
    yield Figure("Embedding-only step, streaming", "ms", got["ours"], *plain, at_most=1.1)
    yield Figure("The same with ModelDeltaTracker, ids only", "ms", got["tracker"], *plain)


def outage(_: int) -> Iterator[Figure]:
    model = models.sharded(models.Bags())
    step, resident = models.embedding_step(model), []
    touched = np.ones((len(TABLES), max(CAPPED_ROWS)), bool)
    touched[:] = False  # having written to every page, so that it does not count as growth
    with stores.ours() as store:
        with trainer_hooks.attach(model, store.server.address, full_send=False) as stream:
            _timed(step, 100)
            stream.flush()
            before = stream.stats().rows_sent
            store.server.kill()
            for _ in range(1000):
                step(features := models.fresh_features())
                np.put_along_axis(touched, features.values().view(len(TABLES), -1).numpy(), True, 1)
                resident.append(psutil.Process().memory_info().rss / 2**20)
            time.sleep(2 * stream.options.interval)
            store.server.start()
            stream.flush(600)
            sent = stream.stats().rows_sent - before
        check_streamed(model, store.client, features)
    early, late = [max(resident[:100])], [max(resident)]
    yield Figure("Server away 1,000 steps: resident", "MiB", late, "at 100", early, at_most=1.05)
    yield Figure("Catching up", "rows sent", [sent], "dirty rows", [int(touched.sum())], at_most=1)
