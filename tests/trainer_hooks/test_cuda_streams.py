"""What `Device` asks of CUDA, with stand-ins that track which work is ordered after which."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import trainer_hooks
from ps_client import errors
from tests.support.parts import check_scan, part_of
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_server_has
from trainer_hooks.base import device
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.part import take_all
from trainer_hooks.capture.dirty_rows import DeviceRows, DirtyRows
from trainer_hooks.capture.marked_part import MarkedPart
from trainer_hooks.capture.row_hashes import RowHashes
from trainer_hooks.capture.tensor_part import ScannedPart, TensorPart, Tensors
from trainer_hooks.stream import loop


class Stream:
    """`after` is all the work that is sure to have run before whatever is enqueued next."""

    def __init__(self, *_, **__):
        self.after = set()

    def wait_stream(self, other):
        self.after |= other.after


class Cuda(threading.local):
    def __init__(self, default, waits):
        self.current, self.waits, self.on_the_tables_device = default, waits, False

    @contextmanager
    def device(self, _):
        before, self.on_the_tables_device = self.on_the_tables_device, True
        yield
        self.on_the_tables_device = before

    @contextmanager
    def stream(self, stream):
        assert self.on_the_tables_device, "leaving this would make a context on GPU 0"
        before, self.current = self.current, stream
        yield
        self.current = before

    @contextmanager
    def training_on(self, stream):
        with self.device(None), self.stream(stream):
            yield


@pytest.fixture
def cuda(monkeypatch):
    default = Stream()
    cuda, empty = Cuda(default, []), torch.empty

    class Event(Stream):
        def record(self):
            self.wait_stream(cuda.current)

        def synchronize(self):
            assert cuda.on_the_tables_device
            cuda.waits.append((threading.get_ident(), self.after))

    stand_ins = {"Stream": Stream, "Event": Event, "device": cuda.device, "stream": cuda.stream}
    stand_ins |= {"default_stream": lambda _: default, "current_stream": lambda _: cuda.current}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k))
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(device.Device, "is_gpu", True)
    monkeypatch.setattr(RowHashes, "_on_host", False)
    monkeypatch.setattr(DirtyRows, "on", lambda on, sizes, clock: DeviceRows(sizes, on, clock))
    yield cuda
    device._own_stream.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.uint8])
def test_the_devices_way_of_scanning_finds_any_flipped_bit(cuda, dtype):
    check_scan("cpu", dtype)


def test_a_gather_falls_between_the_updates_on_any_streams(cuda, monkeypatch):
    part, clock = part_of(TensorPart, torch.zeros(9, 2))
    streams, select, saw = [cuda.current, Stream(), Stream()], Tensors.select, []

    def gather(tensors, rows):
        saw.append(set(cuda.current.after))
        cuda.current.after.add(f"gather {len(saw)}")
        return select(tensors, rows)

    monkeypatch.setattr(Tensors, "select", gather)
    with ThreadPoolExecutor(1) as reader:
        for step, stream in enumerate(streams * 2, 1):
            with cuda.training_on(stream), clock.changing():
                assert step == 1 or f"gather {step - 1}" in stream.after
                stream.after.add(f"update {step}")
            reader.submit(part.read, np.arange(9)).result()
            assert {f"update {earlier}" for earlier in range(1, step + 1)} <= saw[-1]
            assert f"gather {step}" in cuda.waits[-1][1]


def test_no_take_or_read_waits_for_a_step_that_is_enqueued_after_they_have_started(cuda):
    clock = StepClock()
    parts = [part_of(k, torch.zeros(9, 2), clock=clock)[0] for k in (MarkedPart, ScannedPart) * 3]
    with clock.changing():
        parts[2].mark(torch.tensor([4]))
        cuda.current.after.add("first step")
    clock.begin_flush()
    takes, reads = take_all(parts), [part.start_read(np.arange(9)) for part in parts]
    assert not cuda.waits
    cuda.current.after.add("second step")
    assert [ids.tolist() for _, ids in takes] == [[], [], [4], [], [], []]
    assert [len(read()) for read in reads] == [9] * 6
    assert all(awaited == {"first step"} for _, awaited in cuda.waits)


def run_out_of_memory(monkeypatch, owner, name, *, at):
    """Those calls, counted from 0, fail. Gives the numbers of the calls that are yet to fail."""
    method, calls, due = getattr(owner, name), itertools.count(), set(at)

    def failing(*arguments, **keywords):
        if (call := next(calls)) in due:
            due.remove(call)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return method(*arguments, **keywords)

    monkeypatch.setattr(owner, name, failing)
    return due


@pytest.mark.parametrize("ending", ["a reported step", "flush", "snapshot"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Tensors, "select"),
        (device.Device, "upload"),
        (DeviceRows, "mark_where"),
        (torch.Tensor, "nonzero"),
    ],
    ids=["gather", "upload", "mark", "search"],
)
def test_running_out_of_memory_loses_nothing(cuda, to, client, monkeypatch, owner, name, ending):
    monkeypatch.setattr(loop, "_RETRY_SECONDS", 0.01)
    model = nn.Sequential(nn.EmbeddingBag(50, 4), nn.Linear(4, 1))
    options = {"interval": 0.01 if ending == "a reported step" else 600}
    with trainer_hooks.attach(model, **to, **options) as stream:
        stream.flush()
        due = run_out_of_memory(monkeypatch, owner, name, at=(0, 2))
        model(torch.tensor([[3, 49]])).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        snapshot = stream.async_snapshot().result(60).name if ending == "snapshot" else None
        if ending == "flush":
            stream.flush()
        wait_until(lambda: stream.stats().run_step == 1)
        assert_server_has(client, model.state_dict(), snapshot=snapshot)
        assert (due, stream.error, stream.stats().full_sends) == (set(), None, 3)


def test_a_flush_names_a_lack_of_memory_that_lasts(cuda, to, monkeypatch):
    with trainer_hooks.attach(nn.Embedding(5, 2), **to) as stream:
        stream.flush()
        due = run_out_of_memory(monkeypatch, Tensors, "select", at=range(1000))
        with pytest.raises(errors.ExhaustedError, match="out of memory"):
            stream.flush(0.05)
        due.clear()


@pytest.mark.torchrec
def test_optimizer_state_is_not_read_while_it_is_stashed_or_restored(cuda, to, client, monkeypatch):
    from torchrec.distributed.memory_stashing import MemoryStashingManager as Manager

    model, copies, saw = nn.Linear(2, 1), Stream(), []
    adam = torch.optim.Adam(model.parameters())

    def move(what):
        saw.append((what, stream._clock.turnstile.oldest_hold() is not None))
        copies.after.add(what)

    def stash_tensors(*_, **__):
        move("stash")
        return None, lambda *_, **__: move("restore"), None

    copies.synchronize = lambda: move("host waits")
    monkeypatch.setattr(Manager, "_stash_tensors", stash_tensors)
    for name in ("h2d_stream", "d2h_stream"):
        monkeypatch.setattr(Manager, name, lambda: copies)
    with trainer_hooks.attach(model, **to, optimizers=[adam], interval=600) as stream:
        with cuda.device(None):
            Manager.stash_optimizer_state(adam)
            Manager.restore_optimizer_state()
        stream.flush()
    assert saw == [("stash", True), ("host waits", True), ("restore", True)]
    assert all("restore" in awaited for _, awaited in cuda.waits)


def test_rows_whose_memory_has_been_freed_are_not_read():
    part, _ = part_of(TensorPart, rows := torch.zeros(9, 2))
    rows.untyped_storage().resize_(0)
    with pytest.raises(errors.InvalidInputError, match="has been freed"):
        part.read(np.arange(9))


def test_copies_to_the_host_ignore_the_default_device(cuda):
    part, _ = part_of(TensorPart, torch.ones(9, 2))
    with torch.device("meta"):
        assert part.read(np.arange(9)).rows.all()


def test_a_model_streams_and_its_training_thread_never_waits(cuda, to, client):
    model = nn.Sequential(nn.EmbeddingBag(50, 4, sparse=True), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainer_hooks.attach(model, **to, every_steps=1):
        for step in range(20):
            model(torch.tensor([[step, 49]])).sum().backward()
            optimizer.step()
    assert_server_has(client, model.state_dict())
    assert cuda.waits
    assert threading.get_ident() not in {thread for thread, _ in cuda.waits}
