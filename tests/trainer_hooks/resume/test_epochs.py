"""Jobs that run one `stream.steps` loop for each epoch. Needs torch alone."""

from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import trainer_hooks
from ps_client import errors
from tests.support.ranks import RankPool
from tests.support.resuming import CrashError, await_snapshot
from tests.support.state_dicts import assert_same_bits
from tests.trainer_hooks.resume.plain_jobs import Counter, adam_for, fit, net
from tests.trainer_hooks.resume.test_steps import Job, steps_of

pytestmark = pytest.mark.slow


def train_by_epochs(to, crash_at=None, asks_at=None, skips=True, **options):
    """Three epochs of two steps, with a scheduler between them. Gives the first step and state."""
    torch.manual_seed(0)
    decay = torch.optim.lr_scheduler.ExponentialLR(adam := adam_for(model := net()), 0.5)
    given = {"optimizers": [adam], "stateful": {"decay": decay}}
    with suppress(CrashError), trainer_hooks.resume(model, **to, **given, **options) as stream:
        first = stream.step
        for epoch in range(first // 2 if skips else 0, 3):
            for step in stream.steps(2 * epoch + 2):
                await_snapshot(stream)
                fit(model, adam)
                if step == crash_at:
                    raise CrashError
                if step == asks_at:
                    stream.async_snapshot()
            decay.step()
    return first, model.state_dict()


def test_a_scheduled_snapshot_waits_for_a_scheduler_between_two_loops(to):
    train_by_epochs(to, crash_at=3, snapshot_every=2)
    first, state = train_by_epochs(to)
    assert first == 2
    assert_same_bits(state, train_by_epochs(to | {"model_name": to["model_name"] + "-twin"})[1])


def test_a_snapshot_that_has_waited_for_such_a_scheduler_is_taken_at_close(to, client):
    train_by_epochs(to, snapshot_every=6)
    assert steps_of(client) == [0, 6]


@pytest.mark.parametrize("asks_at", [1, 3], ids=["two loops remain", "one loop remains"])
def test_a_run_that_has_missed_a_scheduler_between_two_loops_is_refused(to, asks_at):
    train_by_epochs(to, crash_at=asks_at + 2, asks_at=asks_at)
    with pytest.raises(errors.ConflictError, match=r"stateful\['decay'\].*loop's body"):
        train_by_epochs(to)


def test_a_run_that_dies_before_the_only_scheduler_step_is_refused_when_it_goes_on(to):
    def train():
        decay = torch.optim.lr_scheduler.ExponentialLR(adam := adam_for(model := net()), 0.5)
        with trainer_hooks.resume(model, **to, stateful={"decay": decay}, takeover=True) as stream:
            for step in stream.steps(4 if stream.step else 2):
                fit(model, adam)
                if step == 1:
                    stream.async_snapshot()
            await_snapshot(stream)
            raise CrashError

    with suppress(CrashError):
        train()
    with pytest.raises(errors.ConflictError, match=r"stateful\['decay'\].*loop's body"):
        train()


def test_a_scheduler_that_only_the_second_loop_steps_is_resumed_from_the_first_loops_end(to):
    def train(to, crashes):
        torch.manual_seed(0)
        decay = torch.optim.lr_scheduler.ExponentialLR(adam := adam_for(model := net()), 0.5)
        with suppress(CrashError), trainer_hooks.resume(model, **to) as stream:
            for step in stream.steps(2):
                fit(model, adam)
                if step == 1:
                    stream.async_snapshot()
            await_snapshot(stream)
            for _ in stream.steps(4):
                fit(model, adam)
                if crashes:
                    raise CrashError
                decay.step()
        return model.state_dict()

    train(to, crashes=True)
    twin = train(to | {"model_name": to["model_name"] + "-twin"}, crashes=False)
    assert_same_bits(train(to, crashes=False), twin)


def test_a_run_that_would_miss_a_change_between_two_loops_is_refused_before_it_trains(to):
    with suppress(CrashError), (job := Job(to)).stream as stream:
        for _ in stream.steps(1):
            job.step()
            stream.async_snapshot()
        job.data.at = 0
        for _ in stream.steps(2):
            job.step()
            raise CrashError
    refused = pytest.raises(errors.ConflictError, match=r"stateful\['data'\].*loop's body")
    with refused, Job(to).stream as stream:
        next(stream.steps(2))


def test_a_run_that_steps_a_scheduler_again_for_its_finished_epochs_is_refused(to):
    train_by_epochs(to, crash_at=3, snapshot_every=3)
    with pytest.raises(errors.ConflictError, match=r"stateful\['decay'\].*loop's body"):
        train_by_epochs(to, skips=False)


def train_with_work_between(to, epochs, work, *, skips=True, dies=None):
    """Epochs of two steps. It dies after a snapshot at the place and step of `dies`."""
    torch.manual_seed(0)
    adam = adam_for(model := net())
    each = torch.optim.lr_scheduler.ExponentialLR(adam, 0.5) if work == "decay" else Counter()
    with (
        suppress(CrashError),
        trainer_hooks.resume(model, **to, stateful={work: each}, takeover=True) as stream,
    ):
        for epoch in range(stream.step // 2 if skips else 0, epochs):
            for step in stream.steps(2 * epoch + 2):
                fit(model, adam)
                if dies == ("in the loop", step + 1):
                    stream.async_snapshot()
            if dies == ("after the loop", stream.step):
                stream.async_snapshot()
            if dies and dies[1] == stream.step:
                await_snapshot(stream)
                stream._writer.close(60, settle=False)
                raise CrashError
            if work == "decay":
                each.step()
            else:
                each.at += 1
    return model.state_dict(), each.state_dict()


def test_a_run_that_has_missed_the_only_change_between_two_loops_is_refused_at_close(to):
    train_with_work_between(to, 2, "counter", dies=("in the loop", 2))
    with pytest.raises(errors.ConflictError, match=r"stateful\['counter'\].*loop's body"):
        train_with_work_between(to, 2, "counter")


def test_a_run_that_passes_through_the_loop_in_which_it_died_makes_up_for_the_change(to):
    train_with_work_between(to, 3, "counter", dies=("in the loop", 2))
    assert train_with_work_between(to, 3, "counter", skips=False)[1] == {"at": 3}


def test_a_run_that_died_between_two_loops_before_their_scheduler_is_refused(to):
    train_with_work_between(to, 5, "decay", dies=("after the loop", 6))
    with pytest.raises(errors.ConflictError, match=r"stateful\['decay'\].*loop's body"):
        train_with_work_between(to, 5, "decay")


@pytest.mark.parametrize("work", ["decay", "counter"])
def test_a_longer_run_that_repeats_the_work_after_its_finished_loops_is_refused(to, work):
    train_with_work_between(to, 1, work)
    with pytest.raises(errors.ConflictError, match="loop's body"):
        train_with_work_between(to, 2, work, skips=False)


def test_a_longer_run_that_skips_its_finished_loops_equals_an_unbroken_one(to):
    train_with_work_between(to, 2, "decay")
    state, _ = train_with_work_between(to, 5, "decay")
    twin = to | {"model_name": to["model_name"] + "-twin"}
    assert_same_bits(state, train_with_work_between(twin, 5, "decay")[0])


def test_a_run_that_resumes_in_mid_epoch_and_rewinds_its_data_is_refused(to):
    def train(job):
        with suppress(CrashError), job.stream as stream:
            job.data.at = 0
            for step in stream.steps(4):
                job.step()
                if step == 2:
                    raise CrashError

    train(Job(to, snapshot_every=2))
    with pytest.raises(errors.ConflictError, match=r"stateful\['data'\].*loop's body"):
        train(Job(to))


def validate(model, adam, averaged):
    list(torch.utils.data.DataLoader(range(4)))  # which draws a seed


def average(model, adam, averaged):
    averaged.update_parameters(model)


def halve_the_rate(model, adam, averaged):
    adam.param_groups[0]["lr"] /= 2


def shrink(model, adam, averaged):
    model[2].weight.detach().mul_(0.9)


def freeze(model, adam, averaged):
    model[2].bias.requires_grad_(not model[2].bias.requires_grad)


def train_and_then(work, to, crash_at=None, asks_at=None, **options):
    """Four epochs of three steps, each followed by `work`. Gives the first step and the state."""
    torch.manual_seed(0)
    adam = adam_for(model := net())
    averaged = torch.optim.swa_utils.AveragedModel(model)
    stateful = {"averaged": averaged} if work is average else {}
    stream = trainer_hooks.resume(model, **to, stateful=stateful, **options)
    first = stream.step
    with suppress(CrashError), stream:
        for epoch in range(first // 3, 4):
            for step in stream.steps(3 * epoch + 3):
                await_snapshot(stream)
                fit(model, adam)
                if step == crash_at:
                    raise CrashError
                if step == asks_at:
                    stream.async_snapshot()
            await_snapshot(stream)
            work(model, adam, averaged)
    return first, model.state_dict() | (averaged.state_dict() if stateful else {})


@pytest.mark.parametrize("work", [validate, average, halve_the_rate, shrink, freeze])
@pytest.mark.parametrize("crash_at", [4, 7], ids=["in the second epoch", "in the third"])
def test_a_scheduled_snapshot_comes_after_any_work_between_two_loops(to, work, crash_at):
    train_and_then(work, to, crash_at, snapshot_every=3)
    first, state = train_and_then(work, to)
    assert first == crash_at - 1
    twin = to | {"model_name": to["model_name"] + "-twin"}
    assert_same_bits(state, train_and_then(work, twin)[1])


@pytest.mark.parametrize(
    ("work", "named"),
    [
        (validate, "torch's random"),
        (average, "averaged"),
        (halve_the_rate, "settings of the Adam"),
        (shrink, "parameters"),
    ],
)
def test_a_run_that_has_missed_any_work_between_two_loops_is_refused(to, work, named):
    train_and_then(work, to, crash_at=4, asks_at=2)
    with pytest.raises(errors.ConflictError, match=rf"{named}.*loop's body"):
        train_and_then(work, to)


def train_and_validate_on_the_first_rank(to, crash_at=None):
    torch.manual_seed(dist.get_rank())
    adam = adam_for(model := DistributedDataParallel(net()))
    with suppress(CrashError), trainer_hooks.resume(model, **to, snapshot_every=3) as stream:
        first = stream.step
        for epoch in range(first // 3, 4):
            for step in stream.steps(3 * epoch + 3):
                await_snapshot(stream)
                fit(model, adam)
                if step == crash_at:
                    raise CrashError
            await_snapshot(stream)
            if dist.get_rank() == 0:
                validate(model, adam, None)
    return first, {key: value.numpy() for key, value in model.state_dict().items()}


@pytest.mark.parametrize("crash_at", [4, 7], ids=["in the second epoch", "in the third"])
def test_all_ranks_snapshot_after_the_work_that_one_does_between_two_loops(to, crash_at):
    twin = to | {"model_name": to["model_name"] + "-twin"}
    with RankPool(2) as ranks:
        ranks.run(train_and_validate_on_the_first_rank, to, crash_at)
        resumed = ranks.run(train_and_validate_on_the_first_rank, to)
        unbroken = ranks.run(train_and_validate_on_the_first_rank, twin)
    for (first, state), (_, expected) in zip(resumed, unbroken, strict=True):
        assert first == crash_at - 1
        assert_same_bits(state, expected)


def test_a_run_may_count_its_restarts_before_its_loop(to):
    def train(crash_at):
        with suppress(CrashError), (job := Job(to, snapshot_every=2)).stream as stream:
            job.data.at += 100
            for step in stream.steps(4):
                job.step()
                if step == crash_at:
                    raise CrashError
        return job.data.at

    assert [train(2), train(None)] == [103, 204]


def test_a_longer_run_goes_on_from_what_followed_the_last_loop(to):
    with (job := Job(to, snapshot_every=2)).stream as stream:
        for _ in stream.steps(2):
            job.step()
        job.data.at = 50
    with (job := Job(to)).stream as stream:
        assert (stream.step, job.data.at) == (2, 50)


@pytest.mark.parametrize("crash_at", [4, 7], ids=["in the second epoch", "in the third"])
def test_a_snapshot_at_each_epochs_end_needs_no_place_in_a_plain_loader(to, crash_at):
    def train(to, crash_at=None):
        torch.manual_seed(0)
        adam = adam_for(model := net())
        loader = torch.utils.data.DataLoader(range(12), 4, shuffle=True)
        with suppress(CrashError), trainer_hooks.resume(model, **to, snapshot_every=3) as stream:
            for epoch in range(stream.step // 3, 4):
                for step, ids in zip(stream.steps(3 * epoch + 3), loader, strict=False):
                    await_snapshot(stream)
                    fit(model, adam, ids)
                    if step == crash_at:
                        raise CrashError
        return model.state_dict()

    train(to, crash_at)
    assert_same_bits(train(to), train(to | {"model_name": to["model_name"] + "-twin"}))


def test_a_close_is_preferred_to_a_snapshot_that_came_before_the_work_after_a_loop(to):
    with (job := Job(to)).stream as stream:
        for _ in stream.steps(2):
            job.step()
        stream.snapshot("first-epoch")
        job.data.at = 50
    with (job := Job(to)).stream as stream:
        assert (stream.step, job.data.at) == (2, 50)


def test_a_run_that_has_no_step_left_and_has_missed_the_last_work_is_refused(to):
    train_with_work_between(to, 2, "counter", dies=("in the loop", 4))
    with pytest.raises(errors.ConflictError, match=r"stateful\['counter'\].*loop's body"):
        train_with_work_between(to, 2, "counter")
