"""Each kind of job is killed with -9 and resumed, and must end exactly like an unbroken twin."""

from functools import partial

import pytest
import torch
import torchrec.optim
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

import trainer_hooks
from ps_client import errors
from tests.support import pipelines, recsys, resuming
from tests.support.ranks import pool_fixture
from tests.support.state_dicts import assert_same_bits
from tests.trainer_hooks.resume import plain_jobs as plain
from tests.trainer_hooks.resume import sharded_jobs as sharded

pytestmark = [pytest.mark.torchrec, pytest.mark.slow]
one_rank, two_ranks, three_ranks = pool_fixture(1), pool_fixture(2), pool_fixture(3)

TORCH_OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind is not torch.optim.Optimizer
]
# FBGEMM has no CPU kernel for the rest: the two Adams, the two LAMBs and LARS.
FUSED_OPTIMIZERS = [torchrec.optim.SGD, torchrec.optim.Adagrad, torchrec.optim.RowWiseAdagrad]

STEPS, IMPLICIT, BOTH = ["steps"], ["unmarked"], ["steps", "unmarked"]
"""The loops that a job is run in: `stream.steps(n)`, `range(stream.step, n)`, or each.

Both save the same state. A job takes the second if its work lies between the optimizer and the next
forward pass, where that loop must find the end of the step.
"""

JOBS = [
    *((partial(plain.with_optimizer, kind), 1, STEPS) for kind in TORCH_OPTIMIZERS),
    (plain.scheduler_and_loader, 1, BOTH),
    (plain.work_after_the_optimizer, 1, BOTH),
    (plain.nothing_passed_in, 1, STEPS),
    (plain.built_after_resume, 1, STEPS),
    (plain.optimizer_changed_in_mid_run, 1, STEPS),
    (plain.rate_set_by_hand, 1, IMPLICIT),
    (plain.one_cycle, 1, STEPS),
    (plain.plateau_after_evaluation, 1, STEPS),
    (plain.moving_average, 1, IMPLICIT),
    (plain.weight_averaging, 1, STEPS),
    (plain.accumulation_inside_a_step, 1, STEPS),
    (plain.accumulation_across_steps, 1, STEPS),
    (plain.gradient_scaler, 1, STEPS),
    (plain.adversaries, 1, STEPS),
    (plain.gradients_zeroed_in_place, 1, STEPS),
    (plain.no_optimizer, 1, STEPS),
    (plain.optimizer_in_backward, 1, STEPS),
    (plain.sparse_momentum, 1, STEPS),
    (plain.parameters_of_the_loss, 1, STEPS),
    (plain.table_thawed_in_mid_run, 1, STEPS),
    (plain.optimizer_of_ones_own, 1, STEPS),
    (plain.extra_state, 1, STEPS),
    (plain.batch_norm, 1, IMPLICIT),
    (plain.compiled, 1, IMPLICIT),
    (plain.python_and_numpy_generators, 1, IMPLICIT),
    (plain.shuffled_and_augmented, 1, IMPLICIT),
    (plain.loader_with_a_generator, 1, STEPS),
    (plain.prefetching_workers, 1, STEPS),
    (plain.persistent_workers, 1, STEPS),
    (plain.batches_drawn_ahead, 1, STEPS),
    *((partial(sharded.in_backward, kind), 1, STEPS) for kind in FUSED_OPTIMIZERS),
    (sharded.rowwise_adagrad_with_an_idle_table, 1, STEPS),
    (sharded.warm_up_of_a_plain_model, 1, IMPLICIT),
    (sharded.metrics, 1, STEPS),
    (sharded.semi_synchronous, 1, STEPS),
    (sharded.only_one_table_flagged, 1, STEPS),
    (sharded.counter_based_decay_with_evaluations, 1, STEPS),
    (sharded.ssd_tables, 1, IMPLICIT),
    (sharded.warm_up_and_clipping, 2, STEPS),
    (sharded.scheduled_fused_rates, 2, IMPLICIT),
    (sharded.dense_kernel_and_data_parallel, 2, STEPS),
    (sharded.own_buffers_under_ddp, 2, STEPS),
    (sharded.ddp_accumulation_without_sync, 2, STEPS),
    (sharded.zero_redundancy, 2, STEPS),
    (sharded.fsdp_with_a_later_group, 2, STEPS),
    (sharded.pipeline, 2, BOTH),
    (sharded.ddp_with_evaluations, 3, STEPS),
    (sharded.wide_dense_layers, 3, STEPS),
]


def name_of(job):
    return (
        f"{job.func.__name__}_{job.args[0].__name__}" if isinstance(job, partial) else job.__name__
    )


@pytest.mark.parametrize(
    ("job", "size", "unmarked"),
    [
        pytest.param(job, size, loop == "unmarked", id=f"{name_of(job)}-{loop}")
        for job, size, loops in JOBS
        for loop in loops
    ],
)
def test_a_killed_job_ends_like_an_unbroken_one(request, to, tmp_path, job, size, unmarked):
    ranks = request.getfixturevalue({1: "one_rank", 2: "two_ranks", 3: "three_ranks"}[size])
    if size > 1:
        to["address"] = request.getfixturevalue("shared_fleet")[0].address
    twins = resuming.Twins(job, ranks, to, tmp_path, unmarked=unmarked)
    twins.kill()
    for (first, state), (_, expected) in zip(twins.resume(), twins.unbroken(), strict=True):
        assert first == resuming.RESUMED_AT
        assert_same_bits(state, expected)


def draw_ahead_without_saying():
    model, data = pipelines.build(torch.device("cpu")), trainer_hooks.Batches([None])
    pipeline = TrainPipelineSparseDist(model, recsys.dense_optimizer(model), torch.device("cpu"))
    with pytest.raises(errors.InvalidInputError, match="ahead=N"):
        pipeline.progress(data)


def test_a_pipeline_that_draws_ahead_of_its_saved_place_is_refused(one_rank):
    one_rank.run(draw_ahead_without_saying)
