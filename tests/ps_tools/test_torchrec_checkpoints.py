"""A TorchRec job's checkpoint comes in, is served, and goes back into a job of another size."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchrec.inference.modules import quantize_embeddings

import serving_hooks
from tests.support import recsys
from tests.support.importing import refusal
from tests.support.inspecting import Inspector
from tests.support.ranks import pool_fixture
from tests.support.state_dicts import assert_same_bits, assert_server_has

pytestmark = [pytest.mark.torchrec, pytest.mark.slow]
two_ranks, three_ranks = pool_fixture(2), pool_fixture(3)


def put_b_on_the_last_rank(plan):
    plan["b"].ranks = [last := torch.distributed.get_world_size() - 1]
    plan["b"].sharding_spec.shards[0].placement = torch.distributed._remote_device(
        f"rank:{last}/cpu"
    )


def train_and_save(folder, plan, form, edit_plan=None):
    torch.manual_seed(0)
    model = recsys.shard(recsys.Model(), plan, fused_params=recsys.ADAGRAD, edit_plan=edit_plan)
    recsys.train(model, recsys.dense_optimizer(model), range(3))
    if form == "safetensors":
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(model.state_dict(), storage_writer=writer)
    else:
        job = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
        dcp.save(job, storage_writer=dcp.FileSystemWriter(folder), use_collectives=form == "own")
    return recsys.whole(model.state_dict())


def load(folder, plan):
    torch.manual_seed(1)
    model = recsys.shard(recsys.Model(), plan)
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state)
    return recsys.whole(model.state_dict())


def in_int8(state=None):
    model = recsys.Model(device="cpu")
    if state:
        model.load_state_dict({key: torch.from_numpy(value) for key, value in state.items()})
    return quantize_embeddings(model, torch.qint8, inplace=True)


def every_row(model):
    ids = torch.arange(101)
    values, lengths = torch.cat([ids, ids, ids % 50]), torch.ones(303, dtype=torch.int32)
    features = recsys.KeyedJaggedTensor(["a0", "a1", "b0"], values, lengths=lengths)
    with torch.no_grad():
        return model.sparse(features).values().numpy().tobytes(), model(features).item()


@pytest.mark.parametrize(
    ("plan", "form"),
    [
        ({"a": "grid", "b": "data_parallel"}, "own"),
        ({"a": "column_wise", "b": "table_wise"}, "own"),
        ({"a": "row_wise", "b": "table_wise"}, "without collectives"),
        ({"a": "row_wise", "b": "table_wise"}, "safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else value["a"],
)
def test_a_checkpoint_imports_under_any_plan(two_ranks, client, tmp_path, plan, form):
    trained, _ = two_ranks.run(train_and_save, tmp_path, plan, form)
    Inspector(client).text("import", tmp_path)
    assert_server_has(client, trained)


def test_a_checkpoint_of_two_ranks_serves_in_int8_and_goes_on_with_three(
    two_ranks, three_ranks, client, tmp_path
):
    plan = {"a": "row_wise", "b": "column_wise"}
    trained, _ = two_ranks.run(train_and_save, tmp_path / "in", plan, "own")
    Inspector(client).text("import", tmp_path / "in")

    with serving_hooks.follow(served := in_int8(), client.address, model_name=client.model) as it:
        it.wait_until_ready()
        assert every_row(served) == every_row(in_int8(trained))

    Inspector(client).text("export", tmp_path / "out", "--format", "dcp")
    loaded, *_ = three_ranks.run(load, tmp_path / "out", {"a": "column_wise", "b": "row_wise"})
    assert_same_bits(loaded, trained)


@pytest.mark.parametrize(
    ("form", "sharding", "said"),
    [
        ("without collectives", "row_wise", "do not fill its shape"),
        ("without collectives", "table_wise", "so a rank's files are missing"),
    ],
)
def test_a_checkpoint_without_its_last_rank_is_refused(
    three_ranks, client, tmp_path, form, sharding, said
):
    plan = {"a": "table_wise", "b": sharding}
    edit_plan = put_b_on_the_last_rank if sharding == "table_wise" else None
    three_ranks.run(train_and_save, tmp_path, plan, form, edit_plan)
    for file in (*tmp_path.glob("shard-00003-*"), *tmp_path.glob("__2*")):
        file.unlink()
    result = Inspector(client).run("import", tmp_path)
    assert (result.exit_code, client.tables()) == (1, []) and said in result.stderr


@pytest.mark.parametrize("sharding", ["row_wise", "table_wise"])
def test_safetensors_of_two_ranks_without_the_last_are_refused(
    two_ranks, client, tmp_path, sharding
):
    two_ranks.run(train_and_save, tmp_path, {"a": sharding, "b": "table_wise"}, "safetensors")
    for file in tmp_path.glob("shard-00002-*"):
        file.unlink()
    assert "rank 0 was the job's last" in refusal(client, tmp_path)
