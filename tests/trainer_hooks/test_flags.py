"""Which tables of a sharded model stream, and what is refused by name."""

import pytest
import torch
from torch import nn
from torchrec import optim
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.keyed_jagged_tensor_pool import KeyedJaggedTensorPoolSharder
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.shard import shard_modules
from torchrec.distributed.types import (
    KeyValueParams,
    ObjectPoolShardingPlan,
    ObjectPoolShardingType,
    ShardingPlan,
)
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.keyed_jagged_tensor_pool import KeyedJaggedTensorPool
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import trainer_hooks
from ps_client import errors
from tests.support import recsys
from tests.support.installing import installed
from tests.support.ranks import pool_fixture
from tests.support.recsys import FLAG, Model, dense_optimizer, flush_and_compare, shard, train
from trainer_hooks.model import attachment

pytestmark = pytest.mark.torchrec
ranks = pool_fixture(2)

A, B = (f"sparse.embedding_bags.{table}.weight" for table in "ab")


def flag_by_sharder():
    return shard(Model(), "row_wise", fused_params={**FLAG, "res_store_shards": 3})


def flag_on_the_dense_kernel():
    return shard(Model(), "data_parallel", fused_params=FLAG)


def flag_by_optimizer_arguments():
    model = Model()
    for table, extra in (("a", FLAG), ("b", {})):
        parameters = model.sparse.embedding_bags[table].parameters()
        apply_optimizer_in_backward(optim.SGD, parameters, {"lr": 0.1, **extra})
    return shard(model, "table_wise")


def flag_by_key_value_params():
    def edit(plan):
        plan["b"].key_value_params = KeyValueParams(**FLAG, res_store_shards=2)

    return shard(Model(), "table_wise", edit_plan=edit)


def flag_with_a_list_of_tables():
    return shard(Model(), "row_wise", fused_params={**FLAG, "res_enabled_tables": "b"})


def flag_without_distributed_model_parallel():
    model, sharder = Model(), EmbeddingBagCollectionSharder(fused_params=FLAG)
    plan = recsys.plan_for(model.sparse, sharder, dict.fromkeys("ab", "row_wise"))
    return shard_modules(model, plan=ShardingPlan({"sparse": plan}), sharders=[sharder])


def flag_behind_feature_processors():
    model = Model()
    model.sparse = FeatureProcessedEmbeddingBagCollection(
        EmbeddingBagCollection(model.sparse.embedding_bag_configs(), True, torch.device("meta")),
        PositionWeightedModuleCollection(dict.fromkeys(["a0", "a1", "b0"], 3)),
    )
    inner = EmbeddingBagCollectionSharder(fused_params=FLAG)
    sharder = FeatureProcessedEmbeddingBagCollectionSharder(inner)
    plan = recsys.plan_for(model.sparse, sharder, dict.fromkeys("ab", "table_wise"))
    return DistributedModelParallel(model, plan=ShardingPlan({"sparse": plan}), sharders=[sharder])


def stream_by_install(to, build, without):
    with installed(**to):
        model = build()
        train(model, dense_optimizer(model), range(2))
        (stream,) = attachment.streams_of(model)
        with stream:
            assert stream.step == 2
            flush_and_compare(stream, model, without)
            train(model, dense_optimizer(model), range(2, 4))
            flush_and_compare(stream, model, without)


@pytest.mark.parametrize(
    ("build", "without"),
    [
        (flag_by_sharder, []),
        (flag_on_the_dense_kernel, []),
        (flag_by_optimizer_arguments, [B]),
        (flag_by_key_value_params, [A]),
        (flag_with_a_list_of_tables, [A]),
        (flag_without_distributed_model_parallel, []),
        (flag_behind_feature_processors, []),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_install_streams_just_the_flagged_tables(ranks, to, build, without):
    ranks.run(stream_by_install, to, build, without)


def train_without_a_flag(to):
    with installed(**to):
        model = shard(Model(), "row_wise")
        train(model, dense_optimizer(model), range(2))
        assert not attachment.streams_of(model)
        assert "forward" not in vars(model) and "input_dist" not in vars(model.module.sparse)
        with trainer_hooks.attach(model) as stream:
            flush_and_compare(stream, model)


def test_without_any_flag_install_streams_nothing_and_attach_everything(ranks, to):
    ranks.run(train_without_a_flag, to)


def restore_a_partly_flagged_model(to, start):
    """Returns the keys whose restored values are not the trained model's."""
    trained = flag_with_a_list_of_tables()
    optimizer = dense_optimizer(trained)
    with start(trained, **to) as stream:
        train(trained, optimizer, range(2))
        stream.snapshot("trained")
    model = flag_with_a_list_of_tables()
    trainer_hooks.restore(model, **to, snapshot="trained")
    ours, theirs = (recsys.whole(each.state_dict()) for each in (model, trained))
    return [key for key in theirs if ours[key].tobytes() != theirs[key].tobytes()]


@pytest.mark.parametrize(
    ("start", "left"),
    [(trainer_hooks.resume, []), (trainer_hooks.attach, [A])],
    ids=["stored", "never_streamed"],
)
def test_a_table_without_the_flag_is_restored_if_the_server_has_it(ranks, to, start, left):
    assert ranks.run(restore_a_partly_flagged_model, to, start) == [left, left]


def misspell_tables(to):
    model = shard(Model(), "row_wise", fused_params={**FLAG, "res_enabled_tables": "c"})
    with pytest.raises(errors.InvalidInputError, match=r"names \['c'\].*no table would be"):
        trainer_hooks.attach(model, **to)
    model = shard(Model(), "row_wise", fused_params={**FLAG, "res_enabled_tables": "a,c"})
    with pytest.warns(UserWarning, match=r"names \['c'\]"):
        trainer_hooks.attach(model, **to).close()


def test_a_misspelt_table_is_not_passed_over(ranks, to):
    ranks.run(misspell_tables, to)


def attach_to_an_unknown_kernel(to):
    model = shard(Model(), "table_wise", fused_params=FLAG)
    for kernel in model.module.sparse._lookups[0]._emb_modules:
        kernel._emb_module = nn.Identity()
    with pytest.raises(errors.InvalidInputError, match=r"embedding_bags\.a.*table_parts") as raised:
        trainer_hooks.attach(model, **to)
    return str(raised.value).startswith("on rank 0")


def test_a_flagged_table_that_cannot_be_streamed_is_an_error_on_every_rank(ranks, to):
    assert ranks.run(attach_to_an_unknown_kernel, to) == [False, True]


def test_2d_sharding_is_refused_by_name(to):
    model = DMPCollection.__new__(DMPCollection)  # its constructor insists on a GPU
    nn.Module.__init__(model)
    model._dmp_wrapped_module = Model(device="cpu")
    with pytest.raises(errors.InvalidInputError, match=r"2D sharding \(DMPCollection\)"):
        trainer_hooks.attach(model, **to)


def attach_beside_an_unknown_module(to):
    model = Model()
    model.pool = KeyedJaggedTensorPool(4, {"f": 2})
    sharders = [EmbeddingBagCollectionSharder(), KeyedJaggedTensorPoolSharder()]
    plan = {
        "sparse": recsys.plan_for(model.sparse, sharders[0], dict.fromkeys("ab", "row_wise")),
        "pool": ObjectPoolShardingPlan(ObjectPoolShardingType.ROW_WISE),
    }
    model = DistributedModelParallel(
        model, plan=ShardingPlan(plan), sharders=sharders, init_data_parallel=False
    )
    with pytest.raises(errors.InvalidInputError, match="'pool' is a ShardedKeyedJaggedTensorPool"):
        trainer_hooks.attach(model, **to)
    with trainer_hooks.attach(model, **to, dense=False) as stream:
        stream.flush()


def test_an_unknown_sharded_module_is_refused_or_left_out_on_request(ranks, to, client):
    ranks.run(attach_beside_an_unknown_module, to)
    assert sorted(table.state_key for table in client.tables()) == [A, B]


def reshard_while_streaming(to):
    model = shard(Model(), "table_wise")
    with (
        trainer_hooks.attach(model, **to),
        pytest.raises(errors.InvalidInputError, match="close the stream"),
    ):
        model.module.sparse.update_shards({}, None, None)


def test_resharding_under_a_stream_is_refused(ranks, to):
    ranks.run(reshard_while_streaming, to)


@pytest.mark.parametrize("pooled", [True, False], ids=["bags", "sequences"])
def test_an_unsharded_collection_is_streamed(to, client, pooled):
    model = Model(pooled, device="cpu")
    with trainer_hooks.attach(model, **to) as stream:
        stream.flush()
        train(model, dense_optimizer(model), range(3))
    recsys.assert_server_has(client, model.state_dict())
    assert client.table("a").name == f"sparse.{'embedding_bags' if pooled else 'embeddings'}.a"
