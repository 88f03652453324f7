"""TorchRec's pipelines on two ranks. What they ask of CUDA is stubbed; see also tests/cuda."""

import pytest
import torch
from torchrec import KeyedJaggedTensor, KeyedTensor

import trainer_hooks
from tests.support import pipelines
from tests.support.ranks import pool_fixture
from tests.support.recsys import dense_optimizer
from trainer_hooks.base.clock import StepClock

pytestmark = pytest.mark.torchrec
ranks = pool_fixture(2)
CPU = torch.device("cpu")


def without_cuda(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        for kind in (torch.Tensor, KeyedJaggedTensor, KeyedTensor):
            patch.setattr(kind, "record_stream", lambda *_: None)
        patch.setattr(torch.cpu.Event, "wait", lambda *_: None)
        patch.setattr(torch.cpu.Stream, "device", CPU, raising=False)
        patch.setattr(torch, "get_device_module", lambda *_: torch.cpu)
        function(*arguments)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("TrainPipelineBase", {}, marks=pytest.mark.slow),
        ("TrainPipelineSparseDist", {}),
        ("TrainPipelineFusedSparseDist", {}),
        ("TrainPipelineSemiSync", {"start_batch": 3}),
        pytest.param(
            "TrainPipelineSemiSync",
            {"start_batch": 3, "stash_gradients": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_batch_is_one_step_and_every_read_is_exact(ranks, to, name, options):
    ranks.run(without_cuda, pipelines.check_exact, to, name, CPU, options)


def evaluate_between_batches(to):
    model, data = pipelines.build(CPU), pipelines.batches()
    pipeline = pipelines.train_pipelines.TrainPipelineSemiSync(model, dense_optimizer(model), CPU)
    with trainer_hooks.attach(model, **to) as stream:
        for training in (True, False, False, True):
            model.train(training)
            pipeline.progress(data)
        assert stream.step == 2
        assert stream.verify().ok


def test_a_batch_that_is_only_evaluated_is_no_step(ranks, to):
    ranks.run(without_cuda, evaluate_between_batches, to)


def test_a_batch_whose_later_pass_never_comes_ends_with_the_next_forward():
    clock, weight = StepClock(), torch.ones(1, requires_grad=True)
    weight.register_post_accumulate_grad_hook(lambda _: clock.backward())
    for step in range(3):
        clock.await_pass("table", [torch.ones(1, requires_grad=True) * 2])
        assert clock.step == step
        assert clock.turnstile.oldest_hold() is None
        weight.sum().backward()
        assert clock.turnstile.oldest_hold()
