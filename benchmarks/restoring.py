"""How soon a job has its model back: beside a checkpoint, and across a distance."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed.checkpoint as dcp

import trainer_hooks
from benchmarks import stores
from benchmarks.distance import delayed
from benchmarks.report import Figure, in_turns
from benchmarks.workload import DIM, FULL_ROWS

_ROWS = [min(rows, 500_000) for rows in FULL_ROWS]
_CHANGED = 0.01
_SMALL_TABLES = 400
_ROUND_TRIP_SECONDS = 0.04


def _model(sizes: list[int]) -> torch.nn.Module:
    return torch.nn.ModuleDict(
        {f"t{n}": torch.nn.Embedding(rows, DIM) for n, rows in enumerate(sizes)}
    )


def _seconds(model: torch.nn.Module, trained: torch.nn.Module, load: Callable[[], object]) -> float:
    """The seconds that `load` takes to write the trained rows over zeros."""
    for weight in model.parameters():
        weight.data.zero_()
    started = time.perf_counter()
    load()
    seconds = time.perf_counter() - started
    assert all(map(torch.equal, model.parameters(), trained.parameters()))
    return seconds


def _resuming(model: torch.nn.Module, trained: torch.nn.Module, address: str) -> float:
    """Until the shards have taken the new run's first flush."""
    streams = []

    def resume() -> None:
        streams.append(trainer_hooks.resume(model, address, timeout=600))
        streams[0].flush()

    seconds = _seconds(model, trained, resume)
    streams[0].close()
    return seconds


def large_model(repeats: int) -> Iterator[Figure]:
    trained, model = _model(_ROWS), _model(_ROWS)
    with (
        stores.ours() as ours,
        stores.scratch() as folder,
        warnings.catch_warnings(action="ignore"),
    ):
        address, backup, checkpoint = ours.server.address, str(folder / "backup"), folder / "dcp"
        with trainer_hooks.resume(trained, address, timeout=600) as stream:
            stream.async_snapshot().result()
            ours.back_up(backup)
            for weight in trained.parameters():
                weight.data[torch.rand(len(weight)) < _CHANGED] += 1
            stream.end_step()
            newest = stream.async_snapshot().result().name
        dcp.save(trained.state_dict(), checkpoint_id=checkpoint)
        ours.settle()
        restore = partial(trainer_hooks.restore, model, address, snapshot=newest, progress=False)
        timed = partial(_seconds, model, trained)
        got = in_turns(
            repeats,
            dcp=lambda: timed(lambda: dcp.load(model.state_dict(), checkpoint_id=checkpoint)),
            behind=lambda: timed(partial(restore, backup=backup)),
            restore=lambda: timed(restore),
        )
        ours.back_up(backup)
        got["level"] = [timed(partial(restore, backup=backup)) for _ in range(repeats)]
        got["resume"] = [_resuming(model, trained, address) for _ in range(repeats)]
    rates = {name: [sum(_ROWS) / each / 1000 for each in got[name]] for name in got}
    for name, what in (
        ("level", "Restore with a local backup of the same snapshot"),
        ("behind", "Restore with a local backup that is 1% behind"),
    ):
        yield Figure(what, "k rows/s", rates[name], "dcp.load", rates["dcp"], at_least=0.6)
    what = "Resuming an unchanged model"
    yield Figure(what, "s", got["resume"], "restoring it", got["restore"], at_most=1.3)


def small_tables(repeats: int) -> Iterator[Figure]:
    trained, model = (_model([1000] * _SMALL_TABLES) for _ in range(2))
    with stores.ours() as ours, delayed(ours.server.address, _ROUND_TRIP_SECONDS) as far:
        with trainer_hooks.resume(trained, ours.server.address) as stream:
            stream.end_step()
            stream.async_snapshot().result()
        resuming = partial(_resuming, model, trained)
        got = in_turns(
            repeats, near=partial(resuming, ours.server.address), far=partial(resuming, far)
        )
    what = (
        f"Resuming {_SMALL_TABLES} small tables at a {_ROUND_TRIP_SECONDS * 1000:g} ms round trip"
    )
    yield Figure(what, "s", got["far"], "on loopback", got["near"], at_most=2)
