"""`stream.steps` and `stream.end_step`, and loops that have neither. Needs torch alone."""

from contextlib import suppress

import pytest
import torch
from torch import nn

import trainer_hooks
from ps_client import Client, errors
from tests.support.pacing import await_pause
from tests.support.resuming import CrashError, await_snapshot
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_same_bits, assert_server_has, copy_of
from tests.trainer_hooks.resume.plain_jobs import Counter, adam_for, fit, loss_of, net


class Job:
    def __init__(self, to, **options):
        self.model, self.data = net(), Counter()
        self.adam = adam_for(self.model)
        given = {"optimizers": [self.adam], "stateful": {"data": self.data}}
        self.stream = trainer_hooks.resume(self.model, **to, **given, **options)

    def step(self):
        await_snapshot(self.stream)
        fit(self.model, self.adam)
        self.data.at += 1


def position_of_next_run(to):
    with (job := Job(to)).stream:
        return job.stream.step, job.data.at


def steps_of(client):
    return [snapshot.progress.step for snapshot in client.snapshots()]


def test_steps_go_on_from_the_last_call(to):
    with Job(to).stream as stream:
        assert (list(stream.steps(2)), list(stream.steps(4)), stream.step) == ([0, 1], [2, 3], 4)


def test_end_step_makes_one_step_of_any_number_of_passes(to, client):
    with (job := Job(to, snapshot_every=2)).stream as stream:
        for _ in range(4):
            for _ in range(3):
                loss_of(job.model).backward()
            job.step()
            stream.end_step()
    assert (steps_of(client), client.progress().step) == ([0, 2, 4], 4)


def test_a_step_is_reported_only_once_it_has_ended(to, client):
    with (job := Job(to, interval=0.01)).stream as stream:
        for step in stream.steps(2):
            job.step()
            await_pause(stream)
            assert stream.stats().run_step in (None, *range(step + 1))
        wait_until(lambda: client.progress().step == 2)


def test_a_body_that_ends_its_own_step_does_not_end_two(to):
    with (job := Job(to)).stream as stream:
        for _ in stream.steps(3):
            job.step()
            stream.end_step()
    assert position_of_next_run(to) == (3, 3)


def test_a_loop_goes_on_from_a_snapshot_to_which_its_body_has_gone_back(to):
    trained, good = [], None
    with (job := Job(to)).stream as stream:
        for step in stream.steps(4):
            if trained == [0, 1, 2]:
                stream.set_step(trainer_hooks.restore(job.model, snapshot=good.result(60).name))
                trained.append("back")
                continue
            job.step()
            trained.append(step)
            if step == 0:
                good = stream.async_snapshot()
    assert trained == [0, 1, 2, "back", 1, 2, 3]


@pytest.mark.parametrize("after_training", [False, True])
def test_break_ends_a_step_that_has_trained(to, after_training):
    with (job := Job(to)).stream as stream:
        for step in stream.steps(9):
            if step == 2 and not after_training:
                break
            job.step()
            if step == 2:
                break
    assert position_of_next_run(to) == (2 + after_training, 2 + after_training)


def test_an_error_after_the_optimizer_does_not_pass_for_the_end_of_a_step(to):
    with suppress(CrashError), (job := Job(to, snapshot_every=2)).stream as stream:
        for step in stream.steps(9):
            job.step()
            if step == 2:
                raise CrashError
    assert position_of_next_run(to) == (2, 2)


def test_a_snapshot_that_is_asked_for_inside_a_step_is_of_its_end(to, client):
    with (job := Job(to)).stream as stream:
        for _ in stream.steps(1):
            future = stream.async_snapshot("early")
            job.step()
        assert future.result(60).progress.step == 1
        assert_server_has(client, job.model.state_dict(), snapshot="early")


def test_waiting_for_such_a_snapshot_inside_its_step_is_refused(to):
    with Job(to).stream as stream:
        for _ in stream.steps(1):
            with pytest.raises(errors.InvalidInputError, match="end_step"):
                stream.async_snapshot().result()


def test_a_flush_inside_a_step_is_no_place_to_go_on_from(to):
    with (job := Job(to, snapshot_every=2)).stream as stream:
        for step in stream.steps(9):
            job.step()
            if step == 2:
                stream.close()
                break
    assert position_of_next_run(to) == (2, 2)


def test_a_run_that_has_no_step_with_its_state_is_refused(to):
    with (job := Job(to)).stream as stream:
        for _ in stream.steps(9):
            job.step()
            stream.close()
            break
    with pytest.raises(errors.NotReadyError, match="lacks the trainer's state"):
        Job(to)


def test_a_named_snapshot_inside_a_step_is_followed_by_one_that_resumes(to):
    with suppress(CrashError), (job := Job(to)).stream as stream:
        for _ in stream.steps(1):
            fit(job.model, job.adam)
            stream.snapshot("inside")
            job.data.at += 1
        job.step()
        raise CrashError
    assert position_of_next_run(to) == (1, 1)


def test_a_seed_drawn_before_the_loop_does_not_disturb_a_resumed_run(to):
    drawn = {}
    for ends_at in (3, 9):
        with suppress(CrashError), (job := Job(to, snapshot_every=2)).stream as stream:
            iter(torch.utils.data.DataLoader(range(4)))
            for step in stream.steps(4):
                job.step()
                drawn.setdefault(step, []).append(torch.rand(()))
                if step + 1 == ends_at:
                    raise CrashError
    assert drawn[2][0] == drawn[2][1]


def run_unmarked_loop(to, before, after):
    with suppress(CrashError), (job := Job(to, snapshot_every=2)).stream as stream:
        for _ in range(stream.step, 3):
            await_snapshot(stream)
            before(job)
            fit(job.model, job.adam, torch.arange(4))
            after(job)
        raise CrashError


def count(job):
    job.data.at += 1


@pytest.mark.parametrize(
    ("work", "named"),
    [
        (count, r"stateful\['data'\]"),
        (lambda _: torch.rand(1), "torch's"),
    ],
)
def test_an_unmarked_loop_that_works_on_both_sides_of_a_step_is_refused(to, work, named):
    run_unmarked_loop(to, work, work)
    with pytest.raises(errors.ConflictError, match=rf"{named}.*stream\.steps\("):
        run_unmarked_loop(to, work, work)


def test_the_cure_for_such_a_loop_goes_on_from_its_snapshot(to):
    run_unmarked_loop(to, count, count)
    with (job := Job(to)).stream as stream:
        assert [job.step() or step for step in stream.steps(4)] == [2, 3]


def train_and_save_once(to, place=None, save="flush", **options):
    """It crashes right after saving at that place of step 6. Gives the first step and the state."""
    torch.manual_seed(0)
    model, data = net(), Counter()
    decay = torch.optim.lr_scheduler.ExponentialLR(adam := adam_for(model), 0.9)
    stream = trainer_hooks.resume(model, **to, stateful={"data": data}, takeover=True, **options)
    first = stream.step

    def reach(here):
        await_snapshot(stream)
        if (here, step) == (place, 5):
            getattr(stream, save)()
            await_snapshot(stream)
            stream._writer.close(60, settle=save == "flush")  # so no later state is sent
            raise CrashError

    with suppress(CrashError), stream:
        for step in range(first, 8):  # noqa: B007 - `reach` reads it
            data.at += 1
            reach("after the draw")
            fit(model, adam, torch.arange(4) + data.at)
            reach("before the scheduler")
            decay.step()
            reach("at the end")
    return first, model.state_dict()


@pytest.mark.parametrize(
    ("save", "place", "goes_on_at"),
    [
        ("flush", "after the draw", 4),
        ("flush", "before the scheduler", 4),
        ("flush", "at the end", 6),
        ("async_snapshot", "before the scheduler", 4),
        ("async_snapshot", "at the end", 6),
    ],
)
@pytest.mark.slow
def test_an_unmarked_loop_goes_on_only_from_the_end_of_a_step(to, save, place, goes_on_at):
    train_and_save_once(to, place, save, snapshot_every=4)
    first, state = train_and_save_once(to, snapshot_every=4)
    assert first == goes_on_at
    assert_same_bits(state, train_and_save_once(to | {"model_name": to["model_name"] + "-twin"})[1])


def test_an_unmarked_loop_that_has_only_a_flush_in_mid_step_is_refused(to):
    train_and_save_once(to, "before the scheduler")
    with pytest.raises(errors.NotReadyError, match="inside a step"):
        train_and_save_once(to)


def test_a_scheduler_that_has_finished_does_not_keep_a_flush_from_being_resumed(to):
    def train(stop):
        torch.manual_seed(0)
        warm_up = torch.optim.lr_scheduler.LinearLR(adam := adam_for(model := net()))
        with suppress(CrashError), trainer_hooks.resume(model, **to, takeover=True) as stream:
            first = stream.step
            for step in range(first, stop):
                fit(model, adam)
                if step < 5:
                    warm_up.step()
            stream.flush()
            stream._writer.close(60)
            raise CrashError
        return first

    assert [train(8), train(8)] == [0, 8]


def test_an_unmarked_loop_goes_on_from_a_snapshot_between_its_epochs(to):
    with suppress(CrashError), (job := Job(to)).stream:
        for _ in range(3):
            job.data.at += 1
            fit(job.model, job.adam)
        job.data.at = 0
        job.stream.snapshot("first-epoch")
        job.step()
        raise CrashError
    assert position_of_next_run(to) == (3, 0)


def test_the_last_snapshot_of_an_unmarked_loop_is_taken_at_close(to, client):
    with (job := Job(to, snapshot_every=2)).stream:
        job.step()
        job.step()
    assert steps_of(client) == [0, 2]


@pytest.mark.slow
def test_a_snapshot_of_a_compiled_unmarked_loop_has_the_buffers_of_its_own_step(to, client):
    model, states = net().append(nn.BatchNorm1d(3)), []
    fast, adam = torch.compile(model, backend="eager"), adam_for(model)
    with trainer_hooks.attach(model, **to, snapshot_every=2):
        for _ in range(3):
            fit(fast, adam)
            states.append(copy_of(model.state_dict()))
        assert model[3].num_batches_tracked == 3
    assert_server_has(client, states[1], snapshot=client.snapshots()[0].name)


def test_a_scheduler_class_is_left_as_it_is(to):
    model = net()
    decay = torch.optim.lr_scheduler.StepLR(adam_for(model), 1)
    before = type(decay).step
    with trainer_hooks.resume(model, **to, stateful={"decay": decay}, snapshot_every=1):
        assert type(decay).step is before


def test_a_job_that_another_has_replaced_stops(to):
    old = Job(to, interval=0.01)
    old.stream.flush()
    with Job(to, takeover=True).stream as new:
        new.flush()
        with pytest.raises(errors.FencedError):
            for _ in old.stream.steps(10**9):
                old.step()
    with suppress(errors.FencedError):
        old.stream.close()


def test_a_job_whose_snapshots_keep_failing_stops(to):
    with (job := Job(to, snapshot_every=1)).stream as stream:
        job.data.state_dict = object
        with pytest.raises(errors.PSError, match=r"can no longer save.*stateful\['data'\]"):
            for _ in stream.steps(9):
                fit(job.model, job.adam)
        assert stream.step == 3


def test_a_job_may_ask_to_go_on_without_saving(to):
    with (job := Job(to, snapshot_every=1, stop_on_error=False)).stream as stream:
        job.data.state_dict = object
        assert len(list(stream.steps(9))) == 9
    assert stream.stats().snapshot_failures == 9


def test_a_resume_that_fails_while_loading_can_be_repeated(to):
    with (job := Job(to)).stream as stream:
        for _ in stream.steps(2):
            job.step()
    model, data = net(), Counter()
    options = {"optimizers": [adam_for(model)], "stateful": {"data": data}}
    data.load_state_dict = lambda state: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer_hooks.resume(model, **to, **options)
    del data.load_state_dict
    with trainer_hooks.resume(model, **to, **options) as stream:
        assert (stream.step, data.at) == (2, 2)
        assert_same_bits(model.state_dict(), job.model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("marks_steps", [True, False])
def test_a_last_snapshot_that_was_skipped_is_taken_at_close(server, marks_steps):
    with (job := Job({"address": server.address}, snapshot_every=1)).stream as stream:
        server.kill()  # so that the snapshot of step 1 stays in progress
        for _ in stream.steps(3) if marks_steps else range(3):
            fit(job.model, job.adam)
        assert stream.stats().snapshot_failures
        server.start()
    with Client(server.address) as client:
        assert steps_of(client) == [0, 1, 3]
        assert_server_has(client, job.model.state_dict(), label="latest")
