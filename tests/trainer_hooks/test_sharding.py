"""On two ranks, the server equals `state_dict` under every sharding, kernel and way of training."""

import pytest
import torch
import torch.distributed as dist
from torchrec import DataType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

import trainer_hooks
from tests.support import recsys
from tests.support.ranks import pool_fixture
from tests.support.recsys import FLAG, Model, dense_optimizer, flush_and_compare, shard, train
from tests.support.servers import wait_until

pytestmark = pytest.mark.torchrec
ranks = pool_fixture(2)

MODEL_PARALLEL = ["table_wise", "row_wise", "column_wise", "table_row_wise", "grid"]


def stream_and_compare(to, sharding, kernel="fused", model=None, training=None, optimizer=None):
    model = shard(Model(**model or {}), sharding, kernel, FLAG)
    optimizer = dense_optimizer(model, **optimizer or {})
    with trainer_hooks.attach(model, **to) as stream:
        # Once the full send is over, only the marking of rows can keep the server right.
        before = flush_and_compare(stream, model)
        train(model, optimizer, range(6), **training or {})
        after = flush_and_compare(stream, model)
        assert all((before[key] != after[key]).any() for key in after)
        assert stream.verify().ok
        wait_until(lambda: stream.stats().run_step == 6)


@pytest.mark.parametrize("dtype", [DataType.FP32, DataType.FP16], ids=["float32", "float16"])
@pytest.mark.parametrize(
    ("sharding", "kernel"),
    [*((s, k) for s in MODEL_PARALLEL for k in ("fused", "dense")), ("data_parallel", "dense")],
)
def test_embedding_bags_reach_the_server_exactly(ranks, to, sharding, kernel, dtype):
    ranks.run(stream_and_compare, to, sharding, kernel, model={"dtype": dtype})


@pytest.mark.parametrize("dtype", [DataType.FP32, DataType.FP16], ids=["float32", "float16"])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise"])
def test_sequence_embeddings_reach_the_server_exactly(ranks, to, sharding, dtype):
    ranks.run(stream_and_compare, to, sharding, model={"pooled": False, "dtype": dtype})


@pytest.mark.parametrize("sharding", MODEL_PARALLEL[:4])
def test_variable_batches_mark_the_right_tables(ranks, to, sharding):
    ranks.run(stream_and_compare, to, sharding, training={"variable": True})


@pytest.mark.parametrize("kernel", ["fused", "dense"])
def test_accumulated_gradients_count_a_step_for_each_backward_pass(ranks, to, kernel):
    mixed = {"a": "row_wise", "b": "data_parallel"}
    ranks.run(stream_and_compare, to, mixed, kernel, training={"accumulate": 3})


@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_rows_that_only_weight_decay_moves_are_sent(ranks, to, sharding):
    decay = {"weight_decay": 0.1, "momentum": 0.9}
    ranks.run(stream_and_compare, to, sharding, "dense", optimizer=decay)


def train_with_an_idle_rank(to):
    collection = Model().sparse
    sharder = EmbeddingBagCollectionSharder(fused_params=FLAG)
    plan = recsys.plan_for(collection, sharder, dict.fromkeys(recsys.ROWS, "table_wise"))
    model = DistributedModelParallel(collection, plan=ShardingPlan({"": plan}), sharders=[sharder])
    with trainer_hooks.attach(model, **to, interval=0.05) as stream:
        for step in range(3):
            model(recsys.batch(step)).values().sum().backward()
        wait_until(lambda: stream.stats().run_step == 3)
        flush_and_compare(stream, model)
        return len(stream._parts), stream.run


def test_a_rank_that_holds_nothing_still_delivers_its_steps(ranks, to):
    (tables, run), (none, same_run) = ranks.run(train_with_an_idle_rank, to)
    assert (tables, none) == (2, 0)
    assert run == same_run


def count_rows_sent(to):
    model = shard(Model(), "data_parallel", fused_params=FLAG)
    with trainer_hooks.attach(model, **to, dense=False) as stream:
        stream.flush()
        return stream.stats().rows_sent


def test_exactly_one_rank_sends_a_replicated_table(ranks, to):
    assert ranks.run(count_rows_sent, to) == [sum(recsys.ROWS.values()), 0]


def train_under_ddp(to):
    model = torch.nn.parallel.DistributedDataParallel(Model(device="cpu"))
    with trainer_hooks.attach(model, **to) as stream:
        flush_and_compare(stream, model.module)
        train(model, dense_optimizer(model), range(3))
        flush_and_compare(stream, model.module)
        wait_until(lambda: stream.stats().run_step == 3)


def test_an_unsharded_model_under_ddp_gets_the_other_ranks_updates(ranks, to):
    ranks.run(train_under_ddp, to)


def load_a_checkpoint(to, kernel):
    model, other = (shard(Model(), "column_wise", kernel, FLAG) for _ in range(2))
    with trainer_hooks.attach(model, **to) as stream:
        before = flush_and_compare(stream, model)
        model.load_state_dict(other.state_dict())
        dist.barrier()
        after = flush_and_compare(stream, model)
    key = "sparse.embedding_bags.a.weight"
    assert (before[key] != after[key]).any(axis=1).all()


@pytest.mark.parametrize("kernel", ["fused", "dense"])
def test_load_state_dict_makes_rows_dirty_again(ranks, to, kernel):
    ranks.run(load_a_checkpoint, to, kernel)
