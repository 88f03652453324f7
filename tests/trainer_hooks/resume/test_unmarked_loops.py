"""A loop that marks no steps, and saves anywhere in one, is exact or refused. Needs torch alone."""

import random
import time

import pytest
import torch

from ps_client import errors
from tests.trainer_hooks.resume.plain_jobs import (
    ROWS,
    Counter,
    Sampled,
    loss_of,
)
from tests.trainer_hooks.resume.unmarked_job import (
    EPOCH,
    NAMES_THE_CURE,
    TOTAL,
    Job,
    Position,
    async_snapshot,
    crash,
    flush,
    kill,
    shrink,
    slow,
    snapshot,
    stop,
)


class FromTorch(Counter):
    def draw(self):
        return torch.randint(ROWS, (4,))


class FromPython(Counter):
    def draw(self):
        return torch.tensor(random.sample(range(ROWS), 4))


@pytest.mark.parametrize(
    ("data", "ending"),
    [
        (Position, [stop]),
        slow(FromTorch, [stop]),
        slow(Sampled, [stop]),
        slow(FromPython, [stop]),
        slow(Position, [snapshot, kill]),
        slow(FromTorch, [async_snapshot, kill]),
        slow(FromPython, [flush, kill]),
    ],
)
def test_a_save_after_the_next_draw_is_passed_over(to, data, ending):
    Job(data).run(to, {(6, "drawn"): ending}, snapshot_every=4)
    Job(data).assert_goes_on_at(4, to)


@pytest.mark.parametrize("data", [Position, FromTorch])
@pytest.mark.slow
def test_a_break_after_the_draw_keeps_the_snapshot_that_was_due(to, data):
    Job(data).run(to, {(4, "drawn"): [stop]}, snapshot_every=4)
    Job(data).assert_goes_on_at(4, to)


@pytest.mark.slow
def test_a_break_after_the_draw_with_no_snapshot_before_it_is_refused(to):
    Job().run(to, {(5, "drawn"): [stop]})
    with pytest.raises(errors.NotReadyError, match="inside a step" + NAMES_THE_CURE):
        Job().run(to)


@pytest.mark.slow
def test_a_break_before_the_scheduler_is_passed_over(to):
    Job().run(to, {(6, "before the scheduler"): [stop]}, snapshot_every=4)
    Job().assert_goes_on_at(4, to)


@pytest.mark.parametrize("save", [flush, slow(snapshot)])
def test_a_save_before_the_scheduler_in_the_first_step_is_passed_over(to, save):
    Job().run(to, {(0, "before the scheduler"): [save, kill]}, snapshot_every=4)
    Job().assert_goes_on_at(0, to)


@pytest.mark.parametrize(
    ("save", "place", "ending"),
    [
        (async_snapshot, (4, "end"), crash),
        slow(snapshot, (4, "end"), crash),
    ],
)
def test_a_snapshot_before_an_epochs_scheduler_is_refused(to, save, place, ending):
    Job().run(to, {(2, "before the epoch's end"): [save], place: [ending]})
    with pytest.raises(errors.ConflictError, match=r"stateful\['rare'\]" + NAMES_THE_CURE):
        Job().run(to)


@pytest.mark.parametrize("save", [flush, snapshot])
@pytest.mark.slow
def test_such_a_loop_is_refused_even_if_it_died_before_that_scheduler(to, save):
    script = {(step, "before the epoch's end"): [save] for step in range(EPOCH - 1, TOTAL, EPOCH)}
    Job().run(to, script | {(2, "before the epoch's end"): [save, kill]})
    with pytest.raises(errors.ConflictError, match=r"stateful\['rare'\]" + NAMES_THE_CURE):
        Job().run(to, script)


def evaluate(job, step):
    if step % EPOCH == EPOCH - 1:
        with torch.no_grad():
            loss_of(job.model)


def note_epoch(job, step):
    job.epochs.at = step // EPOCH


def add_noise(job, step):
    job.model[2].bias.data += torch.rand(3)


def rewind(job, step):
    if step % EPOCH == EPOCH - 1:
        job.data.at = 0


@pytest.mark.slow
def test_a_snapshot_before_an_evaluation_that_moves_a_generator_is_refused(to):
    job = Job()
    job.run(to, {(5, "end"): [snapshot, lambda job: evaluate(job, 5)], (7, "end"): [crash]})
    with pytest.raises(errors.ConflictError, match="torch's random generator" + NAMES_THE_CURE):
        job.run(to)


@pytest.mark.parametrize(
    ("data", "work"),
    [
        slow(Position, {}),
        (Position, {"start": note_epoch}),
        slow(Position, {"end": rewind}),
        slow(FromTorch, {"end": evaluate}),
        slow(FromTorch, {"end": add_noise}),
        slow(Position, {"end": shrink}),
    ],
    ids=["plain", "epoch noted at its start", "loader rewound", "evaluation", "noise", "writes"],
)
@pytest.mark.parametrize("closes", [False, slow(True)])
def test_a_save_at_the_end_of_the_body_is_gone_on_from(to, data, work, closes):
    script = {(5, "end"): [stop]} if closes else {(5, "end"): [snapshot], (7, "end"): [crash]}
    Job(data, work).run(to, script)
    Job(data, work).assert_goes_on_at(6, to)


@pytest.mark.slow
def test_a_break_after_an_evaluation_and_a_draw_is_passed_over(to):
    job = Job(FromTorch, {"end": evaluate})
    job.run(to, {(6, "drawn"): [stop]}, snapshot_every=4)
    job.assert_goes_on_at(4, to)


def decay_in_odd_steps(job, step):
    if step % 2:
        job.halving.step()


@pytest.mark.parametrize("ending", [[snapshot, kill], [flush, kill], [stop]])
@pytest.mark.parametrize("step", [3, 5], ids=["its second turn", "its third turn"])
@pytest.mark.slow
def test_a_run_that_ended_just_before_a_periodic_scheduler_is_refused(to, ending, step):
    job = Job(work={"after the end": decay_in_odd_steps})
    job.run(to, {(step, "end"): ending})
    with pytest.raises(errors.ConflictError, match="regular intervals" + NAMES_THE_CURE):
        job.run(to)


@pytest.mark.parametrize("step", [3, 4], ids=["at its turn", "between its turns"])
@pytest.mark.slow
def test_a_run_that_ended_after_a_periodic_scheduler_goes_on(to, step):
    job = Job(work={"end": decay_in_odd_steps})
    job.run(to, {(step, "end"): [snapshot, kill]})
    job.assert_goes_on_at(step + 1, to)


def evaluate_the_draw(job, step):
    if step % EPOCH == 0:
        with torch.no_grad():
            loss_of(job.model)


@pytest.mark.parametrize("step", [6, 7], ids=["after an evaluation", "after a draw alone"])
@pytest.mark.slow
def test_a_break_is_passed_over_in_a_loop_that_evaluates_between_draw_and_training(to, step):
    job = Job(FromTorch, {"drawn": evaluate_the_draw})
    job.run(to, {(step, "drawn"): [stop]}, snapshot_every=4)
    job.assert_goes_on_at(4, to)


@pytest.mark.slow
def test_a_close_after_the_scheduler_is_preferred_to_a_snapshot_before_it(to):
    Job().run(to, {(2, "before the epoch's end"): [snapshot], (2, "end"): [stop]})
    Job().assert_goes_on_at(3, to)


@pytest.mark.slow
def test_a_restart_does_not_get_past_a_missed_turn_of_a_scheduler(to):
    job = Job(work={"after the end": decay_in_odd_steps})
    job.run(to, {(5, "end"): [stop]})
    for _ in range(2):
        with pytest.raises(errors.ConflictError, match="regular intervals"):
            job.run(to, snapshot_every=4)


class TimedPosition(Position):
    def state_dict(self):
        return super().state_dict() | {"seconds": time.perf_counter()}


@pytest.mark.parametrize(
    ("script", "options"),
    [({(5, "end"): [crash]}, {"snapshot_every": 4}), ({(3, "end"): [snapshot, kill]}, {})],
    ids=["scheduled", "asked for"],
)
@pytest.mark.slow
def test_a_timer_in_an_objects_state_is_no_work_of_the_loop(to, script, options):
    Job(TimedPosition).run(to, script, **options)
    Job(TimedPosition).assert_goes_on_at(4, to)
