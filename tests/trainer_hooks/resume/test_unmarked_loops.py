"""A loop that marks no steps, and saves anywhere in one, is exact or refused. Needs torch alone."""

import random
import time
from contextlib import suppress

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

import trainer_hooks
from ps_client import errors
from tests.support.resuming import CrashError, await_snapshot, seed
from tests.support.state_dicts import assert_same_bits
from tests.trainer_hooks.resume.plain_jobs import (
    ROWS,
    Counter,
    Sampled,
    adam_for,
    fit,
    loss_of,
    net,
)
from trainer_hooks.stream.step_ends import gap_snapshots

EPOCH, TOTAL = 3, 9
NAMES_THE_CURE = r".*stream\.steps\("


class Position(Counter):
    def draw(self):
        self.at += 1
        return torch.arange(4) * self.at % ROWS


class FromTorch(Counter):
    def draw(self):
        return torch.randint(ROWS, (4,))


class FromPython(Counter):
    def draw(self):
        return torch.tensor(random.sample(range(ROWS), 4))


class Job:
    """`script` maps a step and a place in it to what the loop does there besides training."""

    def __init__(self, data=Position, work=None):
        self._kind, self._work = data, work or {}

    def run(self, to, script=None, *, first_seed=0, **options):
        """Gives the step at which it began, and the model's last state."""
        seed(first_seed)
        self.model, self.data, self.epochs = net(), self._kind(), Counter()
        self.adam = adam_for(self.model)
        self.decay, self.rare = ExponentialLR(self.adam, 0.9), ExponentialLR(self.adam, 0.5)
        self.halving = ExponentialLR(self.adam, 0.5)
        self.stream, self._script = None, script or {}
        if to is None:
            return self._train(0)
        stateful = {
            "data": self.data,
            "epochs": self.epochs,
            "decay": self.decay,
            "rare": self.rare,
            "halving": self.halving,
        }
        self.stream = trainer_hooks.resume(
            self.model, **to, optimizers=[self.adam], stateful=stateful, takeover=True, **options
        )
        with suppress(CrashError), self.stream:
            return self._train(self.stream.step)

    def _train(self, first):
        for step in range(first, TOTAL):
            self._reach(step, "start")
            ids = self.data.draw()
            if self._reach(step, "drawn"):
                break
            fit(self.model, self.adam, ids)
            if self._reach(step, "before the scheduler"):
                break
            self.decay.step()
            self._reach(step, "before the epoch's end")
            if step % EPOCH == EPOCH - 1:
                self.rare.step()
            if self._reach(step, "end"):
                break
            self._reach(step, "after the end")
        return first, self.model.state_dict()

    def _reach(self, step, place):
        """True if the loop is to end here."""
        if self.stream:
            await_snapshot(self.stream)
        self._work.get(place, lambda *_: None)(self, step)
        return stop in [action(self) for action in self._script.get((step, place), ())]

    def assert_goes_on_at(self, step, to):
        first, state = self.run(to, first_seed=1)
        assert first == step
        assert_same_bits(state, self.run(None)[1])


def stop(job):
    return stop


def crash(job):
    raise CrashError


def kill(job):
    """Nothing more is sent."""
    job.stream._writer.close(60, settle=False)
    raise CrashError


def flush(job):
    job.stream.flush()


def snapshot(job):
    job.stream.snapshot(f"at-{job.stream.step}")


def async_snapshot(job):
    job.stream.async_snapshot().result(60)


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.thorough])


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


def shrink(job, step):
    with torch.no_grad():
        job.model[2].weight.mul_(0.9)


def clip_through_data(job, step):
    job.model[2].weight.data.clamp_(-0.1, 0.1)


@pytest.mark.parametrize("write", [shrink, clip_through_data])
@pytest.mark.parametrize("save", [flush, snapshot])
@pytest.mark.slow
def test_a_save_before_the_loop_writes_parameters_by_hand_is_passed_over(to, save, write):
    job = Job(work={"end": write})
    job.run(to, {(5, "before the epoch's end"): [save, kill]}, snapshot_every=4)
    job.assert_goes_on_at(4, to)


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


def clip(job, step):
    job.model[2].weight.detach().clamp_(-0.1, 0.1)


@pytest.mark.parametrize("write", [clip, clip_through_data])
@pytest.mark.slow
def test_a_loop_that_clips_before_each_forward_pass_goes_on_from_a_scheduled_snapshot(to, write):
    job = Job(work={"start": write})
    job.run(to, {(5, "end"): [crash]}, snapshot_every=4)
    job.assert_goes_on_at(4, to)


def shrink_through_data_in(*steps):
    def write(job, step):
        if step in steps:
            job.model[2].weight.data.mul_(0.9)

    return {"end": write}


@pytest.mark.parametrize(
    ("steps", "script"),
    [
        ([5], {(5, "before the epoch's end"): [snapshot], (7, "end"): [crash]}),
        (range(3, TOTAL), {(5, "before the epoch's end"): [snapshot, kill]}),
    ],
    ids=["once, and the run went on", "after a warm-up, and the run died"],
)
@pytest.mark.slow
def test_a_snapshot_before_writes_that_the_first_step_lacked_is_refused(to, steps, script):
    job = Job(work=shrink_through_data_in(*steps))
    job.run(to, script)
    with pytest.raises(errors.ConflictError, match=r"parameter '2\.weight'" + NAMES_THE_CURE):
        job.run(to)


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


def shrink_through_data(job, step):
    job.model[0].weight.data = job.model[0].weight.data * 0.9


def shrink_as_an_epoch_begins(job, step):
    if step % EPOCH == 0:
        shrink(job, step)


@pytest.mark.parametrize(
    "write", [shrink, slow(shrink_through_data), slow(shrink_as_an_epoch_begins)]
)
def test_a_loop_that_writes_parameters_as_a_step_begins_goes_on_exactly(to, write):
    job = Job(work={"start": write})
    job.run(to, {(2, "end"): [crash]}, snapshot_every=2)
    job.run(to, {(6, "end"): [crash]}, snapshot_every=2, first_seed=2)
    job.assert_goes_on_at(6, to)


@pytest.mark.slow
def test_such_a_loop_is_refused_if_those_parameters_are_too_large_to_copy(to, monkeypatch):
    monkeypatch.setattr(gap_snapshots, "_MOST_COPIED_BYTES", 900)
    job = Job(work={"start": shrink_through_data})
    job.run(to, {(2, "end"): [crash]}, snapshot_every=2)
    with pytest.raises(errors.ConflictError, match=r"parameter '0\.weight'" + NAMES_THE_CURE):
        job.run(to)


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


def evaluate_other_weights(job, step):
    if step % 2:
        weight, position = job.model[2].weight.detach(), torch.get_rng_state()
        kept = weight.clone()
        weight.zero_()
        with torch.no_grad():
            loss_of(job.model)
        weight.copy_(kept)
        torch.set_rng_state(position)


@pytest.mark.slow
def test_weights_that_are_swapped_in_for_an_evaluation_are_no_missed_work(to):
    job = Job(work={"after the end": evaluate_other_weights})
    job.run(to, {(5, "end"): [snapshot, kill]})
    job.assert_goes_on_at(6, to)


@pytest.mark.slow
def test_a_parameter_that_was_made_in_inference_mode_does_not_keep_a_job_from_starting(to):
    model = net()
    with torch.inference_mode():
        model.frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    with trainer_hooks.resume(model, **to, dense=False) as stream:
        fit(model, adam_for(model[0]))
    assert stream.step == 1
