"""What `Device` asks of CUDA, with stand-ins that track which work is ordered after which."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import trainer_hooks
from tests.support.parts import part_of
from tests.support.state_dicts import assert_server_has
from trainer_hooks.base import device
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.part import take_all
from trainer_hooks.capture.dirty_rows import DeviceRows, DirtyRows
from trainer_hooks.capture.marked_part import MarkedPart
from trainer_hooks.capture.tensor_part import ScannedPart, TensorPart, Tensors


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
    monkeypatch.setattr(DirtyRows, "on", lambda on, sizes, clock: DeviceRows(sizes, on, clock))
    yield cuda
    device._own_stream.cache_clear()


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
    clock.settle()
    takes, reads = take_all(parts), [part.start_read(np.arange(9)) for part in parts]
    assert not cuda.waits
    cuda.current.after.add("second step")
    assert [ids.tolist() for _, ids in takes] == [[], [], [4], [], [], []]
    assert [len(read()) for read in reads] == [9] * 6
    assert all(awaited == {"first step"} for _, awaited in cuda.waits)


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
