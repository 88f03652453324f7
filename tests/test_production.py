"""The whole system as it is deployed: ranks, a secured fleet, an int8 replica and a cluster."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

import serving_hooks
import trainer_hooks
from ps_client import Client, errors
from tests.support import inference, recsys
from tests.support.certificates import Secrets
from tests.support.ranks import pool_fixture
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_server_has
from tests.support.valkey import Cluster, FollowerProcess, Reader

pytestmark = [pytest.mark.torchrec, pytest.mark.slow]

SHARDINGS = {"user": "row_wise", "item": "column_wise", "tiny": "table_wise"}

ranks = pool_fixture(2)
_rank = {}  # what a rank keeps between calls


def sharded_float_model(shardings=SHARDINGS):
    model = inference.dlrm("meta")
    sharder = EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.1, **recsys.FLAG})
    plan = recsys.plan_for(model.get_submodule(inference.COLLECTION), sharder, shardings)
    return DistributedModelParallel(
        model, plan=ShardingPlan({inference.COLLECTION: plan}), sharders=[sharder]
    )


def start_training(address, credentials):
    torch.manual_seed(0)
    model = sharded_float_model()
    _rank.update(model=model, optimizer=recsys.dense_optimizer(model))
    _rank["stream"] = trainer_hooks.attach(model, address, credentials=credentials, every_steps=1)
    torch.manual_seed(dist.get_rank())


def train(steps):
    for _ in range(steps):
        ids = torch.cat([torch.randint(rows, (16,)) for rows in inference.ROWS.values()])
        lengths = torch.ones(len(ids), dtype=torch.int32)
        sparse = KeyedJaggedTensor(list(inference.ROWS), ids, lengths=lengths)
        _rank["optimizer"].zero_grad()
        (_rank["model"](torch.rand(16, 13), sparse) - 1).square().mean().backward()
        _rank["optimizer"].step()


def flush():
    _rank["stream"].flush()
    return recsys.whole(_rank["model"].state_dict())


def stop_training():
    _rank.pop("stream").close()


def test_fleet_replica_and_cluster_match_the_trainer_after_a_shard_is_killed(
    ranks, start_fleet, tmp_path, request
):
    cluster = Cluster(tmp_path / "cluster")
    request.addfinalizer(cluster.close)
    secrets = Secrets(tmp_path / "secrets")
    fleet = start_fleet([1, 2, 5], *secrets.server_flags())
    reading, writing = secrets.credentials("read"), secrets.credentials("write")
    model, reader = inference.sharded(), Reader(cluster.client, "default")
    with pytest.raises(errors.UnauthenticatedError):
        serving_hooks.follow(model, fleet[0].address, credentials=secrets.credentials(None))

    flags = ["--address", fleet[2].address, "--url", cluster.url, "--encoding", "int8"]
    valkey = FollowerProcess(tmp_path / "valkey.log", *flags, env=secrets.environment("read"))
    request.addfinalizer(valkey.kill)
    with serving_hooks.follow(model, fleet[1].address, credentials=reading) as replica:
        ranks.run(start_training, fleet[0].address, writing)
        ranks.run(train, 5)
        ranks.run(flush)
        replica.wait_for_step(5, timeout=60)
        wait_until(lambda: reader.meta("status").get("step") == 5)
        early = inference.outputs(model)

        ranks.run(train, 5)
        fleet[1].kill()
        ranks.run(train, 10)
        assert inference.outputs(model).isfinite().all()
        fleet[1].start()
        ranks.run(train, 5)
        state = ranks.run(flush)[0]
        replica.wait_for_step(25, timeout=60)
        ranks.run(stop_training)

    with Client(fleet[0].address, credentials=reading) as client:
        assert_server_has(client, state)

    tensors = {key: torch.from_numpy(value) for key, value in state.items()}
    assert torch.equal(
        inference.outputs(model), inference.outputs(inference.freshly_quantized(tensors))
    )
    assert not torch.equal(inference.outputs(model), early)

    expected = {}
    for key, tensor in tensors.items():
        if ".embedding_bags." in key:
            rows = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(tensor, 8)
            expected[key.removesuffix(".weight")] = rows.numpy()
        else:
            expected[key] = np.atleast_2d(state[key])
    expected = {
        name: dict(enumerate(map(np.ndarray.tobytes, rows))) for name, rows in expected.items()
    }
    wait_until(lambda: {name: reader.rows(name) for name in reader.tables()} == expected)
    assert valkey.stop() == 0
    assert secrets.tokens["read"] not in valkey.output


def follow_on_each_rank(address, model_name, tiny):
    model = sharded_float_model(SHARDINGS | {"tiny": tiny})
    with serving_hooks.follow(model, address, model_name=model_name) as replica:
        replica.wait_for_step(1)
    return recsys.whole(model.state_dict())


@pytest.mark.parametrize("tiny", ["table_wise", "data_parallel"])
def test_a_float_model_sharded_over_processes_follows_on_each_of_them(ranks, client, tiny):
    state = inference.dlrm().state_dict()
    with client.writer() as writer:
        inference.publish(writer, state, 1)
    followed = ranks.run(follow_on_each_rank, client.address, client.model, tiny)[0]
    np.testing.assert_equal(followed, {key: value.numpy() for key, value in state.items()})
