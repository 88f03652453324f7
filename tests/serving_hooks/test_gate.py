import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ps_core.errors import ConflictError
from serving_hooks.follower.sink import StoppedError
from serving_hooks.replica import gate as gate_module
from serving_hooks.replica.gate import Gate
from serving_hooks.replica.guards import guard
from tests.support.servers import wait_until


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def update(gate, log):
    with gate.exclusive():
        log.append("update")


def read(gate, log):
    with gate:
        log.append("read")


def test_a_waiting_update_goes_after_old_readers_and_before_new_ones(threads, monkeypatch):
    monkeypatch.setattr(gate_module, "_PATIENCE", 60)
    gate, log = Gate(), []
    with gate:
        threads.submit(update, gate, log)
        wait_until(lambda: gate._wanted)
        late = threads.submit(read, gate, log)
        wait_until(lambda: gate._queued)
        with gate:
            log.append("nested")
    late.result(60)
    assert log == ["nested", "update", "read"]


def test_a_waiting_reader_goes_between_two_updates(threads):
    gate, log = Gate(), []
    with gate.exclusive():
        threads.submit(read, gate, log)
        wait_until(lambda: gate._queued)
    update(gate, log)
    assert log == ["read", "update"]


def test_a_reader_that_waits_for_a_reader_on_another_thread_does_not_deadlock(threads, monkeypatch):
    monkeypatch.setattr(gate_module, "_PATIENCE", 0.01)
    gate, log = Gate(), []
    with gate:
        updating = threads.submit(update, gate, log)
        wait_until(lambda: gate._wanted)
        threads.submit(read, gate, log).result(60)
    updating.result(60)
    assert log == ["read", "update"]


def test_closing_from_inside_a_reader_cancels_the_waiting_update(threads):
    gate, log = Gate(), []
    with gate:
        updating = threads.submit(update, gate, log)
        wait_until(lambda: gate._wanted)
        gate.close()
        with pytest.raises(StoppedError):
            updating.result(60)
    assert not log


class Model:
    def forward(self, action):
        return action()


def test_a_guarded_method_releases_the_gate_when_it_is_interrupted():
    def interrupt():
        raise KeyboardInterrupt

    gate, model, log = Gate(), Model(), []
    guard(gate, [(model, "forward")])
    assert model.forward(lambda: gate._readers) == 1
    with pytest.raises(KeyboardInterrupt):
        model.forward(interrupt)
    updating = threading.Thread(target=update, args=(gate, log), daemon=True)
    updating.start()
    updating.join(60)
    assert log == ["update"]


def test_neither_a_copy_nor_a_released_model_is_guarded():
    gate, model = Gate(), Model()
    remove = guard(gate, [(model, "forward")])
    twin = copy.deepcopy(model)
    assert twin.forward.__self__ is twin
    with pytest.raises(ConflictError, match="already follows"):
        guard(Gate(), [(model, "forward")])
    remove()
    assert vars(model) == {}
