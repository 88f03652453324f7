import contextlib
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ps_core.errors import InvalidInputError
from tests.support.servers import wait_until
from trainer_hooks.base.clock import StepClock


def loss_that_calls(*hooks):
    value = torch.ones(1, requires_grad=True)
    for hook in reversed(hooks):
        value = value * 2
        value.grad_fn.register_prehook(lambda _, hook=hook: hook())
    return value.sum()


def start_reader(clock):
    seen = []

    def read():
        with clock.reading() as step:
            seen.append(step)

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    return thread, seen


def read_step(clock):
    thread, seen = start_reader(clock)
    thread.join(60)
    return seen[0]


def test_a_backward_pass_is_one_step_however_many_hooks_fire():
    clock = StepClock()
    for _ in range(3):
        loss_that_calls(clock.backward, clock.backward, clock.backward).backward()
    assert clock.step == 3


@pytest.mark.parametrize("failing", [False, True])
def test_the_passes_inside_reentrant_checkpoints_are_part_of_the_outer_one(failing):
    clock, value = StepClock(), torch.ones(1, requires_grad=True)

    def segment(value):
        return value * (loss_that_calls(clock.backward) if torch.is_grad_enabled() else 2)

    if failing:
        value = loss_that_calls(lambda: 1 / 0)
    for _ in range(3):
        value = checkpoint(segment, value, use_reentrant=True)
    with pytest.raises(ZeroDivisionError) if failing else contextlib.nullcontext():
        value.backward()
    assert read_step(clock) == 1


def test_a_reader_that_comes_during_a_pass_sees_its_end():
    clock, readers = StepClock(), []

    def read_meanwhile():
        readers.append(start_reader(clock))
        wait_until(lambda: clock.turnstile._waiters)

    loss_that_calls(clock.backward, read_meanwhile).backward()
    thread, seen = readers[0]
    thread.join(60)
    assert seen == [1]


def test_a_pass_that_fails_lets_readers_in_again():
    clock = StepClock()
    with pytest.raises(ZeroDivisionError):
        loss_that_calls(clock.backward, lambda: 1 / 0).backward()
    assert read_step(clock) == 1


@pytest.mark.parametrize("paused", [False, True])
def test_a_pass_that_fails_finishes_no_step_until_training_goes_on(paused):
    clock = StepClock()
    loss_that_calls(clock.backward).backward()
    with pytest.raises(ZeroDivisionError):  # as between the updates of two fused tables
        loss_that_calls(clock.backward, lambda: 1 / 0, clock.backward).backward()
    assert clock.finished(paused=paused) == 1
    loss_that_calls(clock.backward).backward()
    assert clock.finished(paused=paused) == 3


def test_a_flush_drops_the_hold_of_an_optimizer_that_raised():
    clock = StepClock()
    clock.turnstile.hold("optimizer", "a step", lambda: True)
    clock.begin_flush()
    assert read_step(clock) == 0


def test_a_step_is_unfinished_until_the_optimizer_has_applied_it():
    clock = StepClock()
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    for parameter in (first, second):
        parameter.register_post_accumulate_grad_hook(clock.await_optimizer)
    (first + second).backward()
    for parameter in (first, second):
        assert (clock.step, clock.finished()) == (1, 0)
        clock.optimizer_stepped(torch.optim.SGD([parameter]))
    assert clock.finished() == 1


@pytest.mark.parametrize("step", [-1, 1.5, "3", 2**63])
def test_a_step_must_be_a_natural_number(step):
    with pytest.raises(InvalidInputError, match="a step is an integer"):
        StepClock().set_step(step)
