"""What streaming costs a trainer, with the server there and with it away."""

import contextlib
import os
import time
from collections import defaultdict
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


@contextlib.contextmanager
def _with_a_core_to_itself(server: int) -> Iterator[None]:
    """For the calling thread. The process's other threads share the server's core."""
    cores = os.sched_getaffinity(0)
    with _on_one_core_each(server):
        _pin(os.getpid(), {max(cores)})
        os.sched_setaffinity(0, {min(cores)})
        yield


def check_streamed(model: torch.nn.Module, client: Client, features: Any) -> None:
    """The rows of a step's ids are on the server as they are in `state_dict`."""
    for key, table in model.state_dict().items():
        name = key.removesuffix(".weight")
        if (feature := name.rpartition(".")[2]) in TABLES:
            ids = features[feature].values()
            assert np.array_equal(client.get(name, ids).rows, table.local_shards()[0].tensor[ids])


def _timed(step: Callable[[Any], None], count: int) -> float:
    return models.milliseconds_a_step(step, [models.fresh_features() for _ in range(count)])


@contextlib.contextmanager
def _streaming(
    model: torch.nn.Module, step: Callable[[Any], None], lead: int, store: stores.Ours
) -> Iterator[None]:
    """After `lead` steps, so that as much work spills into the timed steps as out of them."""
    with trainer_hooks.attach(model, store.server.address, full_send=False) as stream:
        stream.flush()
        _timed(step, lead)
        yield
        step(last := models.fresh_features())
    check_streamed(model, store.client, last)


def _cpu_elsewhere() -> float:
    return time.process_time() - time.thread_time()


def whole_step(repeats: int) -> Iterator[Figure]:
    model = models.sharded(models.dlrm())
    step, background = models.whole_step(model), []
    _timed(step, 3)

    def streaming() -> float:
        with _streaming(model, step, 6, store):
            before = _cpu_elsewhere()
            wall = _timed(step, 20)
            background.append((_cpu_elsewhere() - before) * 1000 / 20)
        return wall

    with stores.ours() as store, _on_one_core_each(store.server.process.pid):
        got = in_turns(2 * repeats, plain=lambda: _timed(step, 20), ours=streaming)
    plain = ("no streaming", got["plain"])
    yield Figure("Whole DLRM step, streaming", "ms", got["ours"], *plain, at_most=1.03)
    yield Figure("CPU of the streaming threads in that step", "ms", background, *plain)


def embedding_step(repeats: int) -> Iterator[Figure]:
    model, tracked = models.sharded(models.Bags()), models.sharded(models.Bags())
    tracker = ModelDeltaTrackerTrec(tracked)  # which tracks ids only, by default
    step, tracked_step = models.embedding_step(model), models.embedding_step(tracked)
    fetched_at = 0.0
    cpu: dict[str, list[float]] = defaultdict(list)

    def step_with_tracker(features: Any) -> None:
        nonlocal fetched_at
        tracker.step()
        tracked_step(features)
        if time.monotonic() - fetched_at > 1:  # as often as the stream sends
            fetched_at = time.monotonic()
            assert tracker.get_unique_ids()

    def alone(name: str, step: Callable[[Any], None]) -> float:
        batches = [models.fresh_features() for _ in range(160)]
        with _with_a_core_to_itself(store.server.process.pid):
            before = time.thread_time()
            wall = models.milliseconds_a_step(step, batches)
            cpu[name].append((time.thread_time() - before) * 1000 / len(batches))
        return wall

    def warmed(name: str, step: Callable[[Any], None]) -> float:
        _timed(step, 40)
        return alone(name, step)

    def streaming() -> float:
        with _streaming(model, step, 80, store):
            return alone("ours", step)

    with stores.ours() as store:
        got = in_turns(
            3 * repeats,
            plain=lambda: warmed("plain", step),
            ours=streaming,
            tracker=lambda: warmed("tracker", step_with_tracker),
        )
    plain = ("no streaming", got["plain"])
    yield Figure("Embedding-only step, streaming", "ms", got["ours"], *plain, at_most=1.1)
    yield Figure(
        "CPU of the training thread in that step", "ms", cpu["ours"], "no streaming", cpu["plain"]
    )
    yield Figure("The step with ModelDeltaTracker, ids only", "ms", got["tracker"], *plain)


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
