"""An unmarked loop that writes parameters by hand is exact or refused. Needs torch alone."""

import pytest
import torch

import trainer_hooks
from ps_client import errors
from tests.trainer_hooks.resume.plain_jobs import (
    adam_for,
    fit,
    loss_of,
    net,
)
from tests.trainer_hooks.resume.unmarked_job import (
    EPOCH,
    NAMES_THE_CURE,
    TOTAL,
    Job,
    crash,
    flush,
    kill,
    shrink,
    slow,
    snapshot,
)
from trainer_hooks.stream.step_ends import gap_snapshots


def clip_through_data(job, step):
    job.model[2].weight.data.clamp_(-0.1, 0.1)


@pytest.mark.parametrize("write", [shrink, clip_through_data])
@pytest.mark.parametrize("save", [flush, snapshot])
@pytest.mark.slow
def test_a_save_before_the_loop_writes_parameters_by_hand_is_passed_over(to, save, write):
    job = Job(work={"end": write})
    job.run(to, {(5, "before the epoch's end"): [save, kill]}, snapshot_every=4)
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


def load_other_weights(job, step):
    if step == 0:
        job.model.load_state_dict({key: -value for key, value in job.model.state_dict().items()})


@pytest.mark.slow
def test_a_warm_start_does_not_keep_a_later_write_out_of_a_snapshot(to, client):
    job = Job(work={"start": load_other_weights, "end": clip})
    job.run(to, {(4, "end"): [crash]}, snapshot_every=4)
    assert abs(client.get("2.weight", range(3), label="latest").rows).max() == pytest.approx(0.1)
    job.assert_goes_on_at(4, to)


@pytest.mark.parametrize("write", [shrink, shrink_through_data])
@pytest.mark.slow
def test_a_loop_that_writes_parameters_on_both_sides_of_a_step_goes_on_exactly(to, write):
    job = Job(work={"start": write, "end": write})
    job.run(to, {(4, "end"): [crash]}, snapshot_every=4)
    job.assert_goes_on_at(4, to)
