"""SSD-backed tables, and another custom kernel, in DistributedModelParallel on gloo ranks."""

import os
import shutil
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan

import trainer_hooks
from ps_core.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    NotReadyError,
)
from tests.support import dict_kernel
from tests.support.installing import installed
from tests.support.ranks import pool_fixture
from tests.support.ssd import OPTIMIZERS, VOCABULARY, as_dict, contents, draw, ids_at, loss_of
from trainer_hooks import Kernel, SSDTable

pytestmark = pytest.mark.torchrec

one_rank, two_ranks, three_ranks = pool_fixture(1), pool_fixture(2), pool_fixture(3)
two_hosts = pool_fixture(4)

FEATURES = {"user": ["u0", "u1"], "item": ["i"], "plain": ["p"]}
DYNAMIC = ("user", "item")
FUSED = {"optimizer": OPTIMIZERS["rowwise_adagrad"], "learning_rate": 0.125}
PLAIN_ROWS = torch.linspace(-1, 1, len(VOCABULARY) * 8).view(-1, 8)
CPU = torch.device("cpu")


class Model(torch.nn.Module):
    def __init__(self, pooling, rows, device="meta"):
        super().__init__()
        sizes = {"user": rows, "item": rows, "plain": len(VOCABULARY)}
        tables = [
            {"name": name, "num_embeddings": sizes[name], "embedding_dim": 8, "feature_names": keys}
            for name, keys in FEATURES.items()
        ]
        device = torch.device(device)
        if pooling == "none":
            configs = [torchrec.EmbeddingConfig(**table) for table in tables]
            self.sparse = torchrec.EmbeddingCollection(configs, device=device)
        else:
            mode = torchrec.PoolingType.MEAN if pooling == "mean" else torchrec.PoolingType.SUM
            configs = [torchrec.EmbeddingBagConfig(**table, pooling=mode) for table in tables]
            self.sparse = torchrec.EmbeddingBagCollection(configs, pooling == "weighted", device)
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.pooling = pooling
        self.prefix = "sparse.embeddings." if pooling == "none" else "sparse.embedding_bags."

    def forward(self, features):
        found = self.sparse(features)
        parts = [found[key] for keys in FEATURES.values() for key in keys]
        return self.scale * torch.cat([p.values() if self.pooling == "none" else p for p in parts])


def ssd_kernels(folder, cache_rows=110, **params):
    kernel = Kernel("ssd", directory=folder, cache_rows=cache_rows, init_range=(-1, 1), **params)
    return dict.fromkeys(DYNAMIC, kernel)


def shard_anew(model, kernels, kind="row_wise", fused=FUSED):
    sharders = trainer_hooks.kernel_sharders(kernels, fused_params=dict(fused))
    constraints = {name: ParameterConstraints(sharding_types=[kind]) for name in FEATURES}
    plan = trainer_hooks.kernel_plan(model, sharders, constraints=constraints)
    return DistributedModelParallel(model, None, CPU, plan, sharders)


def shard(kernels, kind="row_wise", pooling="sum", fused=FUSED, model=None):
    model = model or Model(pooling, 2**40)
    sharded = shard_anew(model, kernels, kind, fused)
    sharded.load_state_dict({f"{model.prefix}plain.weight": PLAIN_ROWS}, strict=False)
    for bags in trainer_hooks.ssd_modules(sharded):
        bags._lacks_rows = False  # as after `reset`, which would also empty a reopened directory
    return sharded


def features_of(step, pooling="sum", to_ids=ids_at):
    positions, offsets = draw((step, dist.get_rank()), 4)
    values = torch.cat((to_ids(positions[: offsets[18]]), positions[offsets[18] :]))
    weights = torch.linspace(0.5, 2, len(values)) if pooling == "weighted" else None
    return torchrec.KeyedJaggedTensor(["u0", "u1", "i", "p"], values, weights, offsets.diff())


def train(model, steps):
    for step in steps:
        loss_of(model(features_of(step, model.module.pooling))).backward()


def close(model):
    """Gives this rank's rows."""
    rows = {}
    for bags in trainer_hooks.ssd_modules(model):
        with closing(bags):
            rows |= contents(bags)
    return rows


def joined(ranks):
    tables = {name: {} for name in DYNAMIC}
    for name, rows in (item for rank in ranks for item in rank.items()):
        assert not tables[name].keys() & rows.keys()
        tables[name] |= rows
    return tables


def server_rows(client, prefix="sparse.embedding_bags."):
    return {name: as_dict(client.scan(prefix + name, state=True)) for name in DYNAMIC}


def _train_beside_stock_torchrec(folder, kind, pooling, address, name):
    # The stock table's rows lie so that block routing takes each to the rank that round-robin
    # does. Then even sums across ranks are made in the same order.
    world, size = dist.get_world_size(), len(VOCABULARY)
    if world == 4:
        world, os.environ["LOCAL_WORLD_SIZE"] = 2, "2"
    places = (VOCABULARY.view(np.uint64) % world).astype(np.int64) * size + np.arange(size)
    stock = Model(pooling, world * size)
    sharder = (EmbeddingCollectionSharder if pooling == "none" else EmbeddingBagCollectionSharder)(
        fused_params=dict(FUSED)
    )
    how = {
        "table_wise": sharding_plan.table_wise(0),
        "row_wise": sharding_plan.row_wise(),
        "table_row_wise": sharding_plan.table_row_wise(0),
    }
    plan = sharding_plan.construct_module_sharding_plan(
        stock.sparse, dict.fromkeys(FEATURES, how[kind]), sharder, device_type="cpu"
    )
    for placed in plan.values():
        placed.compute_kernel = "fused"
    plan = ShardingPlan({"sparse": plan})
    prefix = stock.prefix
    stock = DistributedModelParallel(stock, None, CPU, plan, [sharder])
    start = {f"{prefix}plain.weight": PLAIN_ROWS}
    for table in DYNAMIC:
        rows = SSDTable(table, 8, 1, init_range=(-1, 1)).initial_rows(np.tile(VOCABULARY, world))
        start[f"{prefix}{table}.weight"] = torch.from_numpy(rows)
    stock.load_state_dict(start, strict=False)

    ours = shard(ssd_kernels(folder, 26 * dist.get_world_size() + 24), kind, pooling)
    assert set(ours.state_dict()) == {"scale", f"{prefix}plain.weight"}
    with trainer_hooks.attach(ours, address, model_name=name, optimizer_state=True) as stream:
        for step in range(12):
            got = ours(features_of(step, pooling))
            expected = stock(features_of(step, pooling, lambda p: torch.from_numpy(places)[p]))
            assert torch.equal(got, expected)
            for model, output in ((ours, got), (stock, expected)):
                loss_of(output).backward()
                for group in model.fused_optimizer.param_groups:
                    group["lr"] *= 0.9
                model.fused_optimizer.step()
        stream.flush()
        dist.barrier()
        assert stream.verify().ok
    for bags in trainer_hooks.ssd_modules(ours):
        assert all(bags._cache.database.rows[i].count for i in range(len(bags.tables)))  # evicted

    expected, states = {}, stock.fused_optimizer.state_dict()["state"]
    for table in DYNAMIC:
        key = f"{prefix}{table}.weight"
        (state,) = states.get(key, {"": None}).values()
        for part in stock.state_dict()[key].local_shards():
            sums, first = state.local_shards()[0].tensor.numpy(), part.metadata.shard_offsets[0]
            expected[table] = {
                int(VOCABULARY[(first + i) % size]): (part.tensor[i].numpy().tobytes(), s.tobytes())
                for i, s in enumerate(sums)
                if s
            }
    return close(ours), expected, prefix


@pytest.mark.parametrize(
    ("ranks", "kind", "pooling"),
    [
        ("two_ranks", "row_wise", "sum"),
        ("two_ranks", "table_wise", "mean"),
        ("two_ranks", "table_row_wise", "weighted"),
        ("two_ranks", "table_wise", "none"),
        ("two_ranks", "row_wise", "none"),
        ("three_ranks", "row_wise", "mean"),
        ("three_ranks", "table_wise", "sum"),
        ("three_ranks", "table_row_wise", "sum"),
        ("three_ranks", "row_wise", "none"),
        ("two_hosts", "table_row_wise", "sum"),
    ],
)
def test_outputs_rows_and_server_equal_an_in_memory_table(
    request, tmp_path, client, ranks, kind, pooling
):
    results = request.getfixturevalue(ranks).run(
        _train_beside_stock_torchrec, tmp_path, kind, pooling, client.address, client.model
    )
    ours, expected, (prefix, *_) = zip(*results, strict=True)
    assert joined(ours) == joined(expected) == server_rows(client, prefix)
    assert min(joined(ours)["user"]) < -(2**62)


def _train_and_save(folder, address, name):
    model = shard(ssd_kernels(folder / "first"))
    with trainer_hooks.attach(model, address, model_name=name, optimizer_state=True):
        train(model, range(5))
        dcp.save(model.state_dict(), checkpoint_id=folder / "saved")
        trainer_hooks.save_tables(model, folder / "saved")
        saved = {k: v for m in trainer_hooks.ssd_modules(model) for k, v in contents(m).items()}
        train(model, range(5, 15))
    return saved, close(model)


def _resume(folder, kind, address, name):
    model = shard(ssd_kernels(folder / f"resumed-{kind}-{dist.get_world_size()}"), kind)
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder / "saved")
    model.load_state_dict(state)
    with trainer_hooks.attach(model, address, model_name=name, optimizer_state=True) as stream:
        stream.set_step(trainer_hooks.load_tables(model, folder / "saved"))
        stream.flush()
        dist.barrier()
        assert stream.verify().ok
    return close(model)


def test_a_checkpoint_from_two_ranks_resumes_on_one_and_three_and_rewinds_the_server(
    one_rank, two_ranks, three_ranks, tmp_path, client
):
    where = client.address, client.model
    saved, later = map(joined, zip(*two_ranks.run(_train_and_save, tmp_path, *where), strict=True))
    assert server_rows(client) == later
    assert later["user"].keys() > saved["user"].keys()
    for pool, kind in (
        (three_ranks, "row_wise"),
        (one_rank, "row_wise"),
        (three_ranks, "table_wise"),
    ):
        assert joined(pool.run(_resume, tmp_path, kind, *where)) == saved == server_rows(client)
        assert client.progress().step == 5


def _restore(folder, address, name):
    model = shard(ssd_kernels(folder / "restored"))
    train(model, range(50, 60))
    assert trainer_hooks.restore(model, address, model_name=name, progress=False) == 15
    return close(model)


def test_tables_streamed_from_two_ranks_restore_on_three(two_ranks, three_ranks, tmp_path, client):
    where = client.address, client.model
    trained = joined(rows for _, rows in two_ranks.run(_train_and_save, tmp_path, *where))
    assert joined(three_ranks.run(_restore, tmp_path, *where)) == trained


def _train_with_the_flag(folder, address, name):
    with installed(address, model_name=name, optimizer_state=True):
        flags = {"enable_raw_embedding_streaming": True, "res_enabled_tables": "user"}
        kernels = ssd_kernels(folder, max_rows=30, expire_every=2)
        model = shard(kernels, fused=FUSED | flags)
        train(model, range(10))
        assert sum(bags.expire() for bags in trainer_hooks.ssd_modules(model))
        trainer_hooks.attach(model).close()
    return close(model)


def test_the_flag_alone_streams_the_listed_tables_and_their_expiry(two_ranks, tmp_path, client):
    rows = joined(two_ranks.run(_train_with_the_flag, tmp_path, client.address, client.model))
    assert {table.name for table in client.tables()} == {"scale", "sparse.embedding_bags.user"}
    assert as_dict(client.scan("user", state=True)) == rows["user"]
    assert len(rows["user"]) == 30


def _train_with_both_kernels(folder, address, name):
    dict_kernel.register()
    model = shard(ssd_kernels(folder) | {"item": Kernel("dict", fill=3.0)})
    with trainer_hooks.attach(model, address, model_name=name):
        for step in range(6):
            model(features_of(step)).sum().backward()
    close(model)
    looked_up = [features_of(step)["i"].values() for step in range(6)]
    return torch.cat(looked_up).numpy()


def test_a_kernel_from_outside_the_package_trains_and_streams(two_ranks, tmp_path, client):
    results = two_ranks.run(_train_with_both_kernels, tmp_path, client.address, client.model)
    ids, counts = np.unique(np.concatenate(results), return_counts=True)
    got = client.get("item", ids)
    assert client.count("item") == len(ids)
    # TorchRec divides gradients by the world size.
    assert np.allclose(got.rows, 3.0 - 0.125 / 2 * counts[:, None], atol=1e-5)
    assert client.count("user")


def _look_up_small_ids(folder):
    model = shard(ssd_kernels(folder), pooling="none", model=Model("none", 10, "cpu"))
    ids, lengths = torch.tensor([-1, -2, -3, 0], dtype=torch.int32), torch.tensor([3, 0, 0, 1])
    features = torchrec.KeyedJaggedTensor(["u0", "u1", "i", "p"], ids, lengths=lengths)
    sparse = model.module.sparse
    sparse.prefetch(sparse.input_dist(sparse.create_context(), features).wait().wait())
    staged = sum(len(m._cache._prefetcher._stages) for m in trainer_hooks.ssd_modules(model))
    output = model(features)
    output.sum().backward()
    return output[:3].detach().numpy(), close(model), staged


def test_negative_int32_ids_reach_the_rows_of_the_same_int64_ids(three_ranks, tmp_path):
    outputs, rows, staged = zip(*three_ranks.run(_look_up_small_ids, tmp_path), strict=True)
    expected = SSDTable("user", 8, 1, init_range=(-1, 1)).initial_rows(np.array([-1, -2, -3]))
    assert all(np.array_equal(output, expected) for output in outputs)
    assert sorted(joined(rows)["user"]) == [-3, -2, -1]
    assert staged == (1, 1, 1)


class Trainer(Model):
    def forward(self, batch):
        return loss_of(super().forward(batch.sparse_features)), None


def _train_in_a_pipeline(folder):
    model = shard(ssd_kernels(folder), model=Trainer("sum", 2**40))
    batches = (Batch(torch.zeros(1), features_of(step), torch.zeros(1)) for step in range(6))
    pipeline = TrainPipelineSparseDist(model, model.fused_optimizer, CPU)
    for _ in range(6):
        pipeline.progress(batches)
    assert pipeline._pipelined_modules
    return close(model)


def test_a_train_pipeline_gives_the_same_rows_as_a_plain_loop(two_ranks, tmp_path):
    plain = two_ranks.run(_train_and_close, tmp_path / "plain", range(6))
    assert two_ranks.run(_train_in_a_pipeline, tmp_path / "pipelined") == plain


def _look_up_a_variable_batch(folder):
    kernel = ssd_kernels(folder)["user"]
    model = shard(dict.fromkeys(FEATURES, kernel))
    keys, repeats = ["u0", "u1", "i", "p"], torch.tensor([[0, 1], [0, 0], [0, 0], [1, 0]])
    features = torchrec.KeyedJaggedTensor(
        keys,
        torch.tensor([-5, 6, 7, -8, 9, 2**62]),
        lengths=torch.ones(6, dtype=torch.int64),
        stride_per_key_per_rank=[[2], [1], [1], [2]],
        inverse_indices=(keys, repeats),
    )
    output = model(features)
    output.sum().backward()
    close(model)
    return output.detach().numpy()


def test_variable_batches_find_their_rows(two_ranks, tmp_path):
    expected = [
        SSDTable(name, 8, 1, init_range=(-1, 1)).initial_rows(np.array(ids))
        for name, ids in (("user", [-5, 6, 7, 7]), ("item", [-8, -8]), ("plain", [2**62, 9]))
    ]
    for output in two_ranks.run(_look_up_a_variable_batch, tmp_path):
        assert np.array_equal(output, np.concatenate(expected))


def _train_and_close(folder, steps):
    model = shard(ssd_kernels(folder))
    train(model, steps)
    return close(model)


def _is_refused(folder, error, message):
    with pytest.raises(error, match=message):
        model = shard(ssd_kernels(folder))
        try:
            contents(trainer_hooks.ssd_modules(model)[0])
        finally:
            for bags in trainer_hooks.ssd_modules(model):
                bags.close()


def test_directories_resume_only_under_their_own_plan_and_at_one_step(
    two_ranks, three_ranks, tmp_path
):
    whole = two_ranks.run(_train_and_close, tmp_path / "whole", range(6))
    two_ranks.run(_train_and_close, tmp_path / "halves", range(3))
    three_ranks.run(_is_refused, tmp_path / "halves", ConflictError, "another world size")
    assert two_ranks.run(_train_and_close, tmp_path / "halves", range(3, 6)) == whole
    for lost in (tmp_path / "halves" / "sparse").glob("rank-1-*"):
        shutil.rmtree(lost)
    two_ranks.run(_is_refused, tmp_path / "halves", CorruptionError, "different steps")


def _plan_and_report(folder):
    model, kernels = Model("sum", 2**40), ssd_kernels(folder, 1000)
    sharders = trainer_hooks.kernel_sharders(kernels, fused_params=dict(FUSED))
    small = Topology(world_size=2, compute_device="cpu", ddr_cap=64 << 20)
    plan = trainer_hooks.kernel_plan(model, sharders, topology=small).plan["sparse"]
    assert [s.shard_sizes for s in plan["user"].sharding_spec.shards] == [[500, 8]] * 2

    sharded = shard(kernels)
    report = trainer_hooks.memory_report(sharded).uses
    close(sharded)
    assert report["sparse.embedding_bags.plain", "weights"].ram == 100 * 8 * 4
    assert report["sparse.embedding_bags.plain", "optimizer_state"].ram == 100 * 4
    assert report["sparse.embedding_bags.user", "optimizer_state"].ram == 500 * 4
    assert report["", "dense"].ram == 4


def test_the_plan_and_the_report_count_caches(two_ranks, tmp_path):
    two_ranks.run(_plan_and_report, tmp_path)


def _make_mistakes(folder):
    kernels = ssd_kernels(folder)
    for marks, kind, error, message in [
        (kernels, "column_wise", InvalidInputError, "cannot be column_wise"),
        (kernels | {"usr": kernels["user"]}, "row_wise", NotFoundError, "'usr' is marked"),
        ({"user": Kernel("sdd")}, "row_wise", NotFoundError, "no kernel 'sdd'"),
        ({"user": Kernel("ssd", cache=5)}, "row_wise", InvalidInputError, "needs directory"),
    ]:
        with pytest.raises(error, match=message):
            shard(marks, kind)


def test_a_mistake_in_marking_tables_is_named(two_ranks, tmp_path):
    two_ranks.run(_make_mistakes, tmp_path)


def _first_rows(folder, init_fn, **params):
    model = Model("none", 2**40)
    model.sparse.embedding_configs()[0].init_fn = init_fn
    kernel = Kernel("ssd", directory=folder, cache_rows=110, **params)
    sharded = shard(dict.fromkeys(DYNAMIC, kernel), model=model)
    with torch.no_grad():
        rows = sharded.module.sparse(features_of(0))["u0"].values()
    close(sharded)
    return rows.numpy()


def test_a_uniform_init_fn_gives_the_range_of_new_rows(one_rank, tmp_path):
    (rows,) = one_rank.run(_first_rows, tmp_path, partial(torch.nn.init.uniform_, a=2, b=3))
    assert 2 <= rows.min() < rows.max() <= 3


def _initialize_normally(folder):
    with pytest.raises(InvalidInputError, match=r"'user'.*init_fn.*init_range"):
        _first_rows(folder, torch.nn.init.normal_)
    return _first_rows(folder, torch.nn.init.normal_, init_range=(5, 5))


def test_any_other_init_fn_is_refused_until_a_range_replaces_it(one_rank, tmp_path):
    (rows,) = one_rank.run(_initialize_normally, tmp_path)
    assert np.unique(rows).tolist() == [5]


def _load_dense_tensors_alone(folder):
    model = shard_anew(Model("none", 100, "cpu"), ssd_kernels(folder))
    with torch.no_grad():
        model(features_of(0, "none"))  # TorchRec's constructor has loaded the initial weights
        model.load_state_dict(model.state_dict())
        with pytest.raises(NotReadyError, match="load_tables"):
            model(features_of(0, "none"))
    close(model)


def test_a_new_model_is_refused_only_once_a_state_dict_has_left_its_tables_empty(
    one_rank, tmp_path
):
    one_rank.run(_load_dense_tensors_alone, tmp_path)
