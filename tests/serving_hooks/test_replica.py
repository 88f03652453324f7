"""A replica against a real server, for each kind of model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchrec
from prometheus_client import REGISTRY
from torch import nn
from torchrec.distributed.quant_embeddingbag import (
    QuantFeatureProcessedEmbeddingBagCollectionSharder,
)
from torchrec.distributed.tensor_pool import TensorPoolSharder
from torchrec.distributed.types import ObjectPoolShardingPlan, ObjectPoolShardingType, ShardingEnv
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule
from torchrec.modules.tensor_pool import TensorPool

from ps_client import errors
from ps_core.torch_versions import check_version
from serving_hooks.replica import tensors
from tests.support import inference
from tests.support.followers import follow
from tests.support.inference import (
    CPU,
    DIM,
    ROWS,
    change_rows,
    dlrm,
    freshly_quantized,
    outputs,
    position_weighted,
    publish,
    quantized,
    sharded,
    table_name,
)
from tests.support.servers import wait_until

pytestmark = pytest.mark.torchrec

INT8, INT4 = torch.qint8, torch.quint4x2


@pytest.fixture
def trained(writer):
    state = dlrm().state_dict()
    publish(writer, state, 1)
    return state


@pytest.mark.parametrize(
    ("dtype", "sharding"),
    [
        *((dtype, how) for dtype in (INT8, INT4) for how in (None, "table_wise", "row_wise")),
        (INT8, "column_wise"),
        (INT4, "column_wise"),
        (torch.float16, "table_wise"),
        (torch.float32, "table_wise"),
    ],
)
def test_predictions_equal_those_of_a_freshly_quantized_model(
    client, writer, trained, dtype, sharding
):
    model = sharded(dtype, sharding) if sharding else quantized(dlrm(), dtype)
    with follow(model, client) as replica:
        replica.wait_for_step(1)
        assert torch.equal(outputs(model), outputs(freshly_quantized(trained, dtype)))
        change_rows(writer, trained, 2, deletes=2)
        replica.wait_for_step(2)
        assert torch.equal(outputs(model), outputs(freshly_quantized(trained, dtype)))


def test_tables_of_different_precisions_share_one_replica(client, trained):
    mixed = {"per_table_weight_dtype": {"item": INT4, "tiny": torch.float16}}
    model = quantized(dlrm(), INT8, **mixed)
    with follow(model, client) as replica:
        replica.wait_for_step(1)
    assert torch.equal(outputs(model), outputs(freshly_quantized(trained, INT8, **mixed)))


def test_an_int8_model_takes_int8_rows_off_the_wire(client, writer, trained):
    with follow(quantized(dlrm()), client) as replica:
        replica.wait_for_step(1)
        before = replica.stats().bytes_received
        writer.put(table_name("user"), np.arange(100), np.ones((100, DIM), np.float32), 2)
        writer.flush()
        replica.wait_for_step(2)
        assert replica.stats().bytes_received - before == 100 * (DIM + 4 + 16)


def test_a_quantized_sequence_collection_follows(client, writer):
    def build():
        config = torchrec.EmbeddingConfig(50, DIM, "words", feature_names=["text"])
        return nn.ModuleDict({"lookup": torchrec.EmbeddingCollection([config])})

    def quantize(model):
        kind = torchrec.EmbeddingCollection
        mapping = {kind: torchrec.quant.embedding_modules.EmbeddingCollection}
        return quantized(model, additional_qconfig_spec_keys=[kind], additional_mapping=mapping)

    source, model = build(), quantize(build())
    publish(writer, source.state_dict(), 1)
    with follow(model, client) as replica:
        replica.wait_for_step(1)
    text = torchrec.KeyedJaggedTensor(["text"], torch.arange(50), lengths=torch.tensor([50]))
    got, expected = (m["lookup"](text)["text"].values() for m in (model, quantize(source)))
    assert torch.equal(got, expected)


@pytest.mark.parametrize("how", ["whole", "sharded", "assigned"])
def test_a_quantized_collection_with_feature_processors_follows(client, writer, how, monkeypatch):
    source, model = position_weighted(), quantize_inference_model(position_weighted())
    batch = inference.bags_of_four()
    publish(writer, source.state_dict(), 1)
    if how == "sharded":
        # TorchRec names this class to copy the processors, and a torch without CUDA lacks it.
        nccl = type("ProcessGroupNCCL", (), {})
        monkeypatch.setattr(torch._C._distributed_c10d, nccl.__name__, nccl, raising=False)
        sharder = QuantFeatureProcessedEmbeddingBagCollectionSharder()
        model = inference.on_two_ranks(model.requires_grad_(False), sharder, "table_wise", [batch])
    elif how == "assigned":
        state = {key: value.clone() for key, value in model.state_dict().items()}
        model.load_state_dict(state, assign=True)
    with follow(model, client) as replica:
        replica.wait_for_step(1)
    got, expected = (each(batch).to_dict() for each in (model, quantize_inference_model(source)))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assorted():
    model = nn.ModuleDict(
        {
            "dlrm": dlrm(),
            "norm": nn.BatchNorm1d(5000),
            "conv": nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last),
            "brain": nn.Linear(3, 3).bfloat16(),
        }
    )
    model["norm"](torch.randn(4, 5000))
    model.register_buffer("mask", torch.rand(7) > 0.5)
    model.register_buffer("count", torch.randint(2**62, ()))
    return model


@pytest.mark.parametrize("through", ["numpy", "torch"])
def test_a_float_model_gets_tensors_of_every_rank_and_type(client, writer, monkeypatch, through):
    if through == "torch":  # the path that a GPU takes
        monkeypatch.setattr(tensors, "as_array", lambda _: None)
    source, model = assorted(), assorted()
    publish(writer, source.state_dict(), 1)
    with follow(model, client) as replica:
        replica.wait_for_step(1)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_half_model_built_in_inference_mode_gets_rounded_values(client, trained):
    with torch.inference_mode():
        model = dlrm().half()
    with follow(model, client) as replica:
        replica.wait_for_step(1)
    expected = {key: value.half() for key, value in trained.items()}
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("capacities", ["unsharded", None, [10, 50, 30]])
def test_a_tensor_pool_follows_however_it_is_sharded(client, writer, capacities):
    pool = TensorPool(101, 3, torch.int64, CPU)
    if capacities != "unsharded":
        plan = ObjectPoolShardingPlan(ObjectPoolShardingType.ROW_WISE, True, capacities)
        pool = TensorPoolSharder().shard(pool, plan, ShardingEnv.from_local(3, 0), CPU)
        sizes = [len(shard._shard) for shard in pool._local_shard_pools]
        assert (max(sizes) - min(sizes) > 20) == bool(capacities)
    values = torch.randint(2**62, (101, 3))
    publish(writer, {"history._pool": values}, 1)
    with follow(nn.ModuleDict({"history": pool}), client) as replica:
        values[[0, 50, 100]] += 1
        writer.put("history._pool", [0, 50, 100], values[[0, 50, 100]], 2)
        writer.flush()
        replica.wait_for_step(2)
        assert torch.equal(pool(torch.arange(101)), values)


def test_a_prediction_never_sees_a_torn_row_or_an_old_scale(client, writer):
    """Rows flip between two values whose bytes, scales and biases all differ."""
    count = 20_000
    rows = {"user": count}
    versions = [torch.linspace(0, 1, DIM), torch.linspace(900, -300, DIM)]
    state = dlrm(rows=rows).state_dict()
    allowed = []
    _, sparse = inference.every_row(rows)
    for version in versions:
        state[table_name("user") + ".weight"][:] = version
        allowed.append(freshly_quantized(state, rows=rows).sparse_arch(sparse)[0, 0])
    publish(writer, state, 1)
    model = quantized(dlrm(rows=rows))

    def predict(replica):
        seen = set()
        while replica.step < 30 and not replica.error:
            got = model.sparse_arch(sparse)[:, 0]
            fits = [(got == row).all(dim=1) for row in allowed]
            assert (fits[0] | fits[1]).all()
            seen.add(bool(fits[0][0]))
        return seen

    with follow(model, client) as replica, ThreadPoolExecutor(2) as threads:
        replica.wait_for_step(1)
        predictions = [threads.submit(predict, replica) for _ in range(2)]
        for step in range(2, 31):
            writer.put(
                table_name("user"), np.arange(count), versions[step % 2].repeat(count, 1), step
            )
            writer.flush()
            replica.wait_for_step(step)
        assert set.union(*(each.result() for each in predictions)) == {False, True}


def test_an_update_waits_for_the_prediction_in_progress(client, writer, trained):
    model = dlrm()
    weight = model.state_dict()[table_name("tiny") + ".weight"]
    during = []

    def in_the_middle(*_):
        writer.put(table_name("tiny"), [0], np.full((1, DIM), 7, np.float32), 2)
        writer.flush()
        wait_until(lambda: replica._gate._wanted)
        during.append(weight[0, 0].item())

    with follow(model, client) as replica:
        replica.wait_for_step(1)
        before = weight[0, 0].item()
        model.dense_arch.register_forward_hook(in_the_middle)
        model.forward(*inference.every_row())
        replica.wait_for_step(2)
    assert (during, weight[0, 0].item()) == ([before], 7)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dlrm(rows=ROWS | {"item": 58}), r"item': its shape is \(58, 16\) .* \(57, 16\)"),
        (lambda: quantized(dlrm(dim=8)), r"user': its shape is \(301, 8\) .* \(301, 16\)"),
        (
            lambda: dlrm(rows={"users": 301, "item": 57, "tiny": 5}),
            r"no table '.*\.users'; did you mean '.*\.user'",
        ),
    ],
)
def test_a_model_that_differs_is_refused_at_the_start_and_left_alone(
    client, trained, build, message
):
    model = build()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(errors.ConflictError, match=message):
        follow(model, client)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any("forward" in vars(module) for module in model.modules())


def test_what_the_trainer_does_not_stream_can_be_excluded(client, trained):
    model = dlrm()
    model.calibration = nn.Linear(1, 1)
    with pytest.raises(errors.ConflictError, match=r"no table 'calibration\.bias'"):
        follow(model, client)
    with follow(model, client, exclude=["calibration.*"]) as replica:
        replica.wait_for_step(1)
    assert torch.equal(model.over_arch.model[1].bias, trained["over_arch.model.1.bias"])


@pytest.mark.parametrize("wrapped", ["trainer", "replica"])
def test_a_wrapper_around_either_model_does_not_matter(client, writer, wrapped):
    source, model = dlrm(), dlrm()
    publish(writer, source.state_dict(), 1, prefix="model." if wrapped == "trainer" else "")
    with follow(nn.Sequential(model) if wrapped == "replica" else model, client) as replica:
        replica.wait_for_step(1)
    assert torch.equal(outputs(model), outputs(source))


def test_a_tower_that_fits_twice_needs_a_prefix(client, writer):
    towers = nn.ModuleDict({"query": nn.Linear(2, 2), "item": nn.Linear(2, 2)})
    publish(writer, towers.state_dict(), 1)
    model = nn.Linear(2, 2)
    with pytest.raises(errors.ConflictError, match=r"one of 'item\.', 'query\.'"):
        follow(model, client)
    with follow(model, client, prefix="query.") as replica:
        replica.wait_for_step(1)
    torch.testing.assert_close(model.state_dict(), towers["query"].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: quantized(dlrm("meta")), "on the meta device"),
        (lambda: quantized(dlrm(), torch.quint2x4), "is INT2"),
        (lambda: nn.Sequential(torch.ao.nn.quantized.dynamic.Linear(2, 2)), "not a plain tensor"),
        (
            lambda: nn.Sequential(MCHManagedCollisionModule(8, CPU, LFU_EvictionPolicy(), 2)),
            "Cached",
        ),
        (nn.ReLU, "no tables"),
        (dict, "needs an eager"),
    ],
)
def test_a_model_that_cannot_follow_is_told_why(client, build, message):
    with pytest.raises(errors.InvalidInputError, match=message):
        follow(build(), client)


def test_a_missing_torchrec_attribute_is_named(client):
    model = quantized(dlrm())
    del model.get_submodule(inference.COLLECTION)._emb_modules
    with pytest.raises(errors.PSError, match=r"no attribute '_emb_modules'.*torchrec 1\."):
        follow(model, client)


def test_an_untested_torchrec_gives_a_warning(client, monkeypatch):
    monkeypatch.setattr("torchrec.__version__", "1.80.0")
    check_version.cache_clear()
    with pytest.warns(UserWarning, match=r"not 1\.80\.0"):
        follow(quantized(dlrm()), client).close()


def test_a_replica_may_start_before_the_trainer(client, writer):
    source, model = dlrm(), dlrm()
    with follow(model, client) as replica:
        with pytest.raises(TimeoutError, match="no tables yet"):
            replica.wait_until_ready(0.01)
        assert (replica.ready, replica.step) == (False, None)
        publish(writer, source.state_dict(), 4)
        replica.wait_until_ready(float("inf"))
        replica.wait_for_step(4)
        assert (replica.ready, replica.step) == (True, 4)
    assert torch.equal(outputs(model), outputs(source))


def test_a_mismatch_that_comes_later_ends_following_and_not_serving(client):
    model = nn.Linear(2, 2)
    with client.writer() as writer:
        publish(writer, model.state_dict(), 1)
    expected = model(torch.ones(2))
    with follow(model, client) as replica:
        replica.wait_for_step(1)
        client.drop_table("bias")
        client.create_table("bias", 3, num_rows=1)
        wait_until(lambda: replica.error)
        with pytest.raises(errors.ConflictError, match="table 'bias' has changed"):
            replica.wait_for_step(1)
        assert replica.stats().failed
        assert torch.equal(model(torch.ones(2)), expected)


def test_an_id_beyond_the_model_is_an_error_and_no_wrong_row(client, writer):
    client.create_table("words", 2)
    writer.put("words", [1], np.ones((1, 2), np.float32), 1)
    writer.flush()
    model = nn.ModuleDict({"words": nn.Embedding(3, 2)})
    with follow(model, client) as replica:
        replica.wait_for_step(1)
        writer.put("words", [-1], np.ones((1, 2), np.float32), 2)
        writer.flush()
        with pytest.raises(errors.ConflictError, match="has id -1, but the model has only 3 rows"):
            replica.wait_for_step(2)
    assert model["words"].weight.tolist() == [[0, 0], [1, 1], [0, 0]]


def test_waiting_for_a_step_means_a_step_of_the_latest_run(client):
    old, new, model = (nn.Linear(2, 2) for _ in range(3))
    with client.writer() as writer:
        publish(writer, old.state_dict(), 100)
    with follow(model, client) as replica, client.writer("resumed") as writer:
        replica.wait_for_step(100)
        with replica.paused():
            publish(writer, new.state_dict(), 50)
            with pytest.raises(TimeoutError, match="lacks step 50"):
                replica.wait_for_step(50, timeout=0.1)
        replica.wait_for_step(50)
        assert (replica.stats().run, replica.step) == ("resumed", 50)
    assert torch.equal(model.weight, new.weight)


def test_metrics_report_step_lag_and_rows(client, writer, trained):
    def metric(name):
        labels = {"model": client.model, "name": "one"}
        return REGISTRY.get_sample_value(f"ps_replica_{name}", labels)

    with follow(dlrm(), client, name="one") as replica:
        replica.wait_for_step(1)
        copied = metric("rows_applied_total")
        with replica.paused():
            change_rows(writer, trained, 8, count=3, deletes=1)
            wait_until(lambda: metric("lag_steps") == 7 and metric("lag_seconds") > 1)
        replica.wait_for_step(8)
        gauges = [metric(name) for name in ("ready", "connected", "step", "lag_steps")]
        assert gauges == [1, 1, 8, 0]
        assert (metric("rows_applied_total") - copied, metric("rows_deleted_total")) == (9, 3)
    assert metric("ready") is None
