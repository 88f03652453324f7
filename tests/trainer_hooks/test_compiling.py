"""`torch.compile` around a model that streams, or that `install` watches."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trainer_hooks
from tests.support import pipelines
from tests.support.installing import installed, uninstall
from tests.support.ranks import pool_fixture
from tests.support.recsys import FLAG, Model, dense_optimizer, flush_and_compare, shard, train
from tests.support.tbes import assert_exact, fit, make_tbe

pytestmark = pytest.mark.torchrec
rank = pool_fixture(1)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    yield
    uninstall()


def train_compiled(to, fused_params):
    torch.compiler.reset()
    with installed(**to):
        model = shard(Model(), "table_wise", fused_params=fused_params)
        compiled, optimizer = torch.compile(model, backend="eager"), dense_optimizer(model)
        train(compiled, optimizer, range(2))
        with trainer_hooks.attach(model) as stream:
            assert stream.step == (2 if fused_params else 0)
            flush_and_compare(stream, model)
            train(compiled, optimizer, range(2, 4))
            flush_and_compare(stream, model)
            assert stream.step == (4 if fused_params else 2)
        train(compiled, optimizer, [4])
    dist.barrier()


@pytest.mark.slow
@pytest.mark.parametrize("fused_params", [FLAG, {}], ids=["flag", "attached_once_compiled"])
@pytest.mark.thorough
def test_a_compiled_sharded_model_streams(rank, to, fused_params):
    rank.run(train_compiled, to, fused_params)


def test_a_compiled_tbe_streams_from_its_flag(to, client):
    trainer_hooks.install(**to, full_send=False)
    tbe = make_tbe(enable_raw_embedding_streaming=True)
    compiled = torch.compile(tbe, backend="eager")
    fit(compiled, list(range(20)), [*range(9), *[0] * 11])
    with trainer_hooks.attach(tbe) as stream:
        stream.flush()
        fit(compiled, [1], [2])
        assert stream.step == 2
    assert_exact(client, tbe)


def test_a_tbe_that_must_be_in_one_graph_is_refused_by_name(to):
    compiled = torch.compile(make_tbe(), backend="eager", fullgraph=True)
    with trainer_hooks.attach(compiled, **to):
        with pytest.raises(Exception, match=r"streams an FBGEMM TBE.*without fullgraph=True"):
            fit(compiled, [1], [2])


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_autograd_is_refused_by_name(to, fullgraph):
    compiler = torch.compile(backend="eager", fullgraph=fullgraph)
    with trainer_hooks.attach(model := nn.Linear(2, 1), **to):
        loss = model(torch.ones(2)).sum()
        with torch._dynamo.compiled_autograd._enable(compiler):
            with pytest.raises(Exception, match="cannot be streamed under compiled autograd"):
                loss.backward()


def train_in_the_compiling_pipeline(to):
    torch.compiler.reset()
    cpu = torch.device("cpu")
    model, data = pipelines.build(cpu), pipelines.batches()
    kinds = pipelines.train_pipelines
    config = kinds.TorchCompileConfig(False, False, "eager", compile_on_iter=1)
    pipeline = kinds.TrainPipelinePT2(
        model, dense_optimizer(model), cpu, config, input_transformer=lambda batch: batch
    )
    with trainer_hooks.attach(model, **to) as stream:
        for step in range(1, 4):
            pipeline.progress(data)
            flush_and_compare(stream, model)
            assert stream.step == step


@pytest.mark.slow
def test_the_pipeline_that_compiles_streams(rank, to):
    rank.run(train_in_the_compiling_pipeline, to)


class Counting(nn.Linear):
    def forward(self, rows):
        self.calls = self.calls + 1  # which runs torch's registration hooks
        return super().forward(rows)


def test_one_graph_without_a_tbe_compiles_and_streams_with_a_compiled_optimizer(to, client):
    trainer_hooks.install(**to)
    model = Counting(2, 1)
    model.register_buffer("calls", torch.zeros(()))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(torch.ones(2))
    step = torch.compile(torch.optim.SGD(model.parameters(), 0.5).step, backend="eager")
    with trainer_hooks.attach(compiled) as stream:
        for _ in range(3):
            compiled(torch.ones(2)).sum().backward()
            step()
            assert stream._clock.finished() == stream.step
            assert stream.verify().ok
    assert client.progress().step == 3
    assert client.get("calls", [0]).rows.item() == 4
