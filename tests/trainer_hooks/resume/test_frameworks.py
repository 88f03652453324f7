"""With our callback, a framework's job that is killed ends like one that never had the callback.

tests/release/test_frameworks_page.py does the same for Accelerate, and for Lightning on two ranks.
"""

import os
import pickle
import signal
from pathlib import Path

import pytest

from tests.support import resuming
from tests.support.programs import Programs
from tests.support.state_dicts import assert_same_bits, copy_of
from tests.trainer_hooks.resume.framework_jobs import lightning_job, transformers_job

pytestmark = pytest.mark.slow

JOBS = {"lightning": lightning_job, "transformers": transformers_job}
PERSISTENT = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    programs = Programs(
        __name__,
        "trainer_hooks.lightning",
        "transformers.trainer",
        "transformers.models.gpt2.modeling_gpt2",
    )

    def run(framework, to, *, seed=0, ends=None, **settings):
        """`ends` is a step and a signal. Gives the exit status, or else what `play` has saved."""
        folder = tmp_path_factory.mktemp("run")
        given = [framework, to, str(folder), seed, ends, settings]
        ending = programs.run(f"from {__name__} import play; play(*given)", given=given)
        assert ending.status == (-ends[1] if ends else 0), ending.output
        return None if ends else pickle.loads((folder / "result").read_bytes())

    yield run
    programs.close()


def play(framework, to, folder, seed, ends, settings):
    steps = []

    def stop(stream, step):
        steps.append(step)
        if stream:
            resuming.await_snapshot(stream)
        if ends and step == ends[0]:
            resuming.die() if ends[1] == signal.SIGKILL else os.kill(os.getpid(), ends[1])

    resuming.seed(seed)
    state, counts = JOBS[framework](to, folder, stop, **settings)
    Path(folder, "result").write_bytes(pickle.dumps((steps[:1], copy_of(state), counts)))


def assert_resumes(run, framework, to, first, settings):
    began, state, counts = run(framework, to, seed=1, **settings)
    _, expected, expected_counts = run(framework, None, **settings)
    assert (began, counts) == (first, expected_counts)
    assert_same_bits(state, expected)


@pytest.mark.parametrize(
    ("framework", "killed_at", "settings"),
    [
        ("lightning", 6, {"max_epochs": 3}),
        ("lightning", 10, {"max_epochs": 4, "data": "persistent", "num_sanity_val_steps": 0}),
        ("lightning", 10, {"max_epochs": 4, "data": "persistent", "val_check_interval": 2}),
        ("lightning", 10, {"max_epochs": 3, "val_check_interval": 3}),
        ("lightning", 10, {"max_epochs": 4, "data": "even"}),
        ("lightning", 10, {"max_epochs": 5, "accumulate_grad_batches": 2}),
        ("lightning", 10, {"max_steps": 14, "data": "endless", "val_check_interval": 4}),
        ("lightning", 10, {"max_steps": 14, "data": "stateful", "val_check_interval": 4}),
        (
            "transformers",
            10,
            {"num_train_epochs": 3, "gradient_accumulation_steps": 2} | PERSISTENT,
        ),
        ("transformers", 10, {"max_steps": 14, "gradient_accumulation_steps": 3}),
    ],
    ids=str,
)
def test_a_killed_job_goes_on_from_its_snapshot(run, to, framework, killed_at, settings):
    run(framework, to, ends=(killed_at, signal.SIGKILL), **settings)
    assert_resumes(run, framework, to, [killed_at // 4 * 4], settings)


@pytest.mark.parametrize(
    ("framework", "settings"),
    [("lightning", {"max_epochs": 3}), ("transformers", {"max_steps": 9})],
)
def test_a_preempted_job_loses_no_step(run, to, framework, settings):
    run(framework, to, ends=(6, signal.SIGTERM), **settings)
    assert_resumes(run, framework, to, [7], settings)


@pytest.mark.parametrize(
    ("framework", "settings"),
    [("lightning", {"max_epochs": 2}), ("transformers", {"max_steps": 5})],
)
@pytest.mark.thorough
def test_a_finished_job_that_is_started_again_trains_nothing(run, to, framework, settings):
    run(framework, to, **settings)
    assert_resumes(run, framework, to, [], settings)


@pytest.mark.parametrize(
    ("framework", "limit", "first", "settings"),
    [
        ("lightning", "max_epochs", 5, {}),
        # The first run must end at an evaluation, or else the Trainer adds one of its own.
        (
            "transformers",
            "num_train_epochs",
            4,
            {"lr_scheduler_type": "constant", "gradient_accumulation_steps": 3},
        ),
    ],
)
@pytest.mark.thorough
def test_a_finished_job_goes_on_for_more_epochs(run, to, framework, limit, first, settings):
    run(framework, to, **settings, **{limit: 1})
    assert_resumes(run, framework, to, [first], settings | {limit: 2})
