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
import torch.distributed as dist
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec

import trainer_hooks
from benchmarks import cores, models, stores
from benchmarks.report import Figure, in_turns
from benchmarks.workload import CAPPED_ROWS, TABLES
from ps_client import Client
from tests.support.ranks import RankPool

_LOOP_STEP_SECONDS = 0.09
"""A reference step this often changes a little over 100,000 distinct rows a second."""


def check_streamed(model: torch.nn.Module, client: Client, features: Any) -> None:
    """The rows of a step's ids are on the server as they are in this rank's `state_dict`."""
    for key, table in model.state_dict().items():
        name = key.removesuffix(".weight")
        if (feature := name.rpartition(".")[2]) in TABLES:
            ids = features[feature].values()
            for shard in table.local_shards():
                assert np.array_equal(client.get(name, ids).rows, shard.tensor[ids])


def _timed(step: Callable[[Any], None], count: int) -> float:
    return models.milliseconds_a_step(step, [models.fresh_features() for _ in range(count)])


@contextlib.contextmanager
def _streaming(
    model: torch.nn.Module, step: Callable[[Any], None], address: str
) -> Iterator[trainer_hooks.Stream]:
    """With default options, as after the first full send."""
    with trainer_hooks.attach(model, address, full_send=False) as stream:
        stream.flush()
        yield stream
        step(last := models.fresh_features())
    with Client(address) as client:
        check_streamed(model, client, last)


@contextlib.contextmanager
def _rate(stream: trainer_hooks.Stream, rates: list[float]) -> Iterator[None]:
    """Notes the thousands of rows a second that the server acknowledges meanwhile."""
    rows, started = stream.stats().rows_sent, time.perf_counter()
    yield
    rates.append((stream.stats().rows_sent - rows) / (time.perf_counter() - started) / 1000)


def _cpu_elsewhere() -> float:
    return time.process_time() - time.thread_time()


def _whole_steps(address: str, turns: int, count: int) -> dict[str, list[float]]:
    """Milliseconds a step on this rank: `plain`, `ours`, and `background` CPU in the latter."""
    model = models.sharded(models.dlrm())
    step, background = models.whole_step(model), []
    _timed(step, 3)

    def streaming() -> float:
        with _streaming(model, step, address) as stream:
            _timed(step, 6)  # so that as much work spills into the timed steps as out of them
            before, delivered = _cpu_elsewhere(), stream.stats().delivered_step
            wall = _timed(step, count)
            background.append((_cpu_elsewhere() - before) * 1000 / count)
            # A step is delivered only with its dense tensors.
            assert stream.stats().delivered_step > delivered + count // 2
        return wall

    got = in_turns(turns, plain=lambda: _timed(step, count), ours=streaming)
    return got | {"background": background}


def whole_step(repeats: int) -> Iterator[Figure]:
    with stores.ours() as store, cores.one_each(store.server.process.pid):
        got = _whole_steps(store.server.address, 2 * repeats, 20)
    plain = ("no streaming", got["plain"])
    yield Figure("Whole DLRM step, streaming", "ms", got["ours"], *plain, at_most=1.03)
    yield Figure("CPU of the streaming threads in that step", "ms", got["background"], *plain)


def _on_own_core(address: str, turns: int) -> dict[str, list[float]]:
    available = sorted(os.sched_getaffinity(0))
    cores.pin(os.getpid(), {available[dist.get_rank() % len(available)]})
    return _whole_steps(address, turns, 15)


def two_ranks(repeats: int) -> Iterator[Figure]:
    with stores.ours() as store, RankPool(2, timeout=600) as ranks:
        got, _ = ranks.run(_on_own_core, store.server.address, repeats)
    what = "Whole DLRM step on two ranks, which share their cores with the server"
    yield Figure(what, "ms", got["ours"], "no streaming", got["plain"])


def embedding_step(repeats: int) -> Iterator[Figure]:
    model, tracked = models.sharded(models.Bags()), models.sharded(models.Bags())
    tracker = ModelDeltaTrackerTrec(tracked)  # which tracks ids only, by default
    step, tracked_step = models.embedding_step(model), models.embedding_step(tracked)
    fetched_at, rates = 0.0, []
    cpu: dict[str, list[float]] = defaultdict(list)

    def step_with_tracker(features: Any) -> None:
        nonlocal fetched_at
        tracker.step()
        tracked_step(features)
        if time.monotonic() - fetched_at > 1:  # as often as the stream sends
            fetched_at = time.monotonic()
            assert tracker.get_unique_ids()

    def alone(
        name: str, step: Callable[[Any], None], stream: trainer_hooks.Stream | None = None
    ) -> float:
        batches = [models.fresh_features() for _ in range(340 if stream else 180)]
        lead = 100 if stream else 20
        with cores.one_for_this_thread(store.server.process.pid):
            models.milliseconds_a_step(step, batches[:lead])
            with _rate(stream, rates) if stream else contextlib.nullcontext():
                before = time.thread_time()
                wall = models.milliseconds_a_step(step, batches[lead:])
                cpu[name].append((time.thread_time() - before) * 1000 / len(batches[lead:]))
        return wall

    def streaming() -> float:
        with _streaming(model, step, store.server.address) as stream:
            return alone("ours", step, stream)

    with stores.ours() as store:
        cores.give_way(store.server.process.pid)
        got = in_turns(
            2 * repeats,
            plain=lambda: alone("plain", step),
            ours=streaming,
            tracker=lambda: alone("tracker", step_with_tracker),
        )
    plain = ("no streaming", got["plain"])
    yield Figure("Embedding-only step, streaming", "ms", got["ours"], *plain, at_most=1.1)
    yield Figure(
        "CPU of the training thread in that step", "ms", cpu["ours"], "no streaming", cpu["plain"]
    )
    yield Figure("Acknowledged meanwhile", "k rows/s", rates, "100 k", [100])
    yield Figure("The step with ModelDeltaTracker, ids only", "ms", got["tracker"], *plain)


def _count_until(deadline: float) -> int:
    """Thousands of turns of a loop that never lets go of the GIL."""
    thousands = 0
    while time.perf_counter() < deadline:
        for _ in range(1000):
            pass
        thousands += 1
    return thousands


def python_loop(repeats: int) -> Iterator[Figure]:
    model = models.sharded(models.Bags())
    step, rates, lags = models.embedding_step(model), [], []
    shares: dict[bool, list[float]] = defaultdict(list)

    def loop(seconds: int) -> tuple[float, float]:
        """Millions of turns a second between the steps, and the percentage of that time it ran."""
        thousands, wall, cpu = 0, 0.0, 0.0
        with cores.one_for_this_thread(store.server.process.pid):
            for _ in range(round(seconds / _LOOP_STEP_SECONDS)):
                deadline = time.perf_counter() + _LOOP_STEP_SECONDS
                step(models.fresh_features())
                started, worked = time.perf_counter(), time.thread_time()
                thousands += _count_until(deadline)
                wall += time.perf_counter() - started
                cpu += time.thread_time() - worked
        return thousands / wall / 1000, 100 * cpu / wall

    def plain() -> float:
        speed, share = loop(2)
        shares[False].append(share)
        return speed

    def streaming() -> float:
        with _streaming(model, step, store.server.address) as stream:
            loop(2)
            with _rate(stream, rates):
                speed, share = loop(4)
            lags.append(stream.stats().lag_steps * _LOOP_STEP_SECONDS)
        shares[True].append(share)
        return speed

    with stores.ours() as store:
        cores.give_way(store.server.process.pid)
        got = in_turns(repeats, plain=plain, ours=streaming)
    what = "A pure-Python loop between steps, streaming"
    yield Figure(what, "M turns/s", got["ours"], "no streaming", got["plain"], at_least=0.97)
    yield Figure("Time for which it has the GIL", "%", shares[True], "no streaming", shares[False])
    yield Figure("Acknowledged meanwhile", "k rows/s", rates, "100 k", [100])
    yield Figure("The server is behind by", "s", lags, "the interval", [1])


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
