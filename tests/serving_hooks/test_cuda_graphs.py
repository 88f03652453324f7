"""When a CUDA graph's methods run, without a GPU. tests/cuda has real graphs."""

import threading

import pytest
import torch
from torch import nn

import serving_hooks
from ps_client import errors
from serving_hooks.replica import entrance
from tests.support.inference import publish
from tests.support.servers import wait_until

pytestmark = pytest.mark.torchrec


@pytest.fixture
def graph(monkeypatch):
    """Takes the place of torch's class, and runs `work` where that would call the driver."""

    class Graph:
        def work(self):
            pass

        def call_the_driver(self):
            self.work()

        capture_begin = capture_end = replay = call_the_driver

    assert all(hasattr(torch.cuda.CUDAGraph, name) for name in ("capture_begin", "replay"))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    return Graph()


@pytest.fixture
def served(graph, client, to):
    """A replica at step 1, its model, and a function that makes step 2 wait at the gate."""

    def update():
        publish(writer, nn.Linear(2, 2).state_dict(), 2)
        wait_until(lambda: replica._gate._wanted)

    with client.writer() as writer:
        publish(writer, nn.Linear(2, 2).state_dict(), 1)
        with serving_hooks.follow(model := nn.Linear(2, 2), **to) as replica:
            replica.wait_for_step(1)
            yield replica, model, update


def test_an_update_waits_from_the_start_of_a_capture_to_its_end(graph, served):
    replica, _, update = served
    graph.capture_begin()
    update()
    assert replica.step == 1
    graph.capture_end()
    replica.wait_for_step(2)


def test_an_update_waits_for_a_replay(graph, served):
    (replica, _, update), during = served, []
    graph.work = lambda: (update(), during.append(replica.step))
    graph.replay()
    replica.wait_for_step(2)
    assert during == [1]


@pytest.mark.parametrize("failing", ["capture_begin", "capture_end"])
def test_a_capture_that_fails_lets_updates_go_on(graph, served, failing):
    if failing == "capture_end":
        graph.capture_begin()
    graph.work = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        getattr(graph, failing)()
    assert not served[0]._gate.held


def test_only_a_graph_that_calls_the_model_waits_for_its_first_snapshot(graph, to, monkeypatch):
    monkeypatch.setattr(entrance, "_STALL_SECONDS", 0.01)
    other, replayed = type(graph)(), threading.Event()
    with serving_hooks.follow(model := nn.Linear(2, 2), **to, label="production") as replica:
        for each, call in ((graph, model), (other, nn.Linear(2, 2))):
            each.capture_begin()
            call(torch.ones(2))
            each.capture_end()
            each.work = replayed.set
        replica._gate.incomplete = True
        with pytest.raises(errors.NotReadyError, match="only a part of a snapshot"):
            graph.replay()
        assert not replayed.is_set()
        other.replay()
        assert replayed.is_set()


def test_torchs_methods_are_put_back_when_the_last_replica_closes(graph, to):
    plain = type(graph).replay
    first, second = (serving_hooks.follow(nn.Linear(2, 2), **to) for _ in range(2))
    first.close()
    assert type(graph).replay is not plain
    second.close()
    assert type(graph).replay is plain
