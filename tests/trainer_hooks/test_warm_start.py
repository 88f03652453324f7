"""`restore` into a model that differs from the stored one."""

import logging

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import trainer_hooks
from ps_client import TableSchema, errors
from tests.support import fsdp, recsys
from tests.support.collisions import Hashed, raw_ids_of_step
from tests.support.ranks import pool_fixture
from tests.support.state_dicts import assert_same_bits, copy_of
from trainer_hooks import restore

ranks = pool_fixture(2)


def net(top=2, **tables):
    """Each table is given as its rows, or as its rows and columns."""
    shapes = {name: size if isinstance(size, tuple) else (size, 4) for name, size in tables.items()}
    embeddings = {name: nn.Embedding(*shape) for name, shape in shapes.items()}
    return nn.ModuleDict({"tables": nn.ModuleDict(embeddings), "top": nn.Linear(4, top)})


def step(model, optimizer):
    optimizer.zero_grad()
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()


def publish(model, to, at=7, snapshot=None):
    adam = torch.optim.Adam(model.parameters())
    with trainer_hooks.attach(model, **to, optimizers=[adam]) as stream:
        step(model, adam)
        stream.set_step(at)
        if snapshot:
            stream.snapshot(snapshot)
    return copy_of(model.state_dict())


@pytest.fixture
def stored(to):
    return publish(net(user=10, item=10, gone=5), to)


def test_what_fits_is_loaded_and_the_rest_is_reported(to, stored, caplog):
    model = net(top=3, user=15, item=6, gone=(5, 8), new=3)
    expected = copy_of(model.state_dict())
    expected["tables.user.weight"][:10] = stored["tables.user.weight"]
    expected["tables.item.weight"] = stored["tables.item.weight"][:6]
    with caplog.at_level(logging.WARNING):
        result = restore(model, **to, strict=False)
    assert_same_bits(model.state_dict(), expected)
    assert (result, f"{result}", isinstance(result, trainer_hooks.Restored)) == (7, "7", True)
    assert list(result.loaded) == list(result.partial) == ["tables.user", "tables.item"]
    assert sorted(result.left) == ["tables.gone", "tables.new", "top.bias", "top.weight"]
    assert sorted(result.unused) == ["tables.gone", "top.bias", "top.weight"]
    assert "left 'tables.new' as it was: the server lacks it" in result.report
    assert result.report in caplog.text


def test_a_model_with_a_table_fewer_needs_no_option_and_gets_a_plain_int(to, stored):
    model = net(user=10, item=10)
    assert type(restore(model, **to)) is int
    del stored["tables.gone.weight"]
    assert_same_bits(model.state_dict(), stored)


@pytest.mark.parametrize(
    ("options", "loaded"),
    [
        ({"include": "user"}, ["tables.user"]),
        ({"include": ["tables.user.weight", "top"]}, ["tables.user", "top.weight", "top.bias"]),
        ({"include": ["tables"], "exclude": ["u*", "new"]}, ["tables.item"]),
        ({"exclude": {"tables", "gone", "bias"}}, ["top.weight"]),
    ],
)
def test_include_and_exclude_choose_by_parts_of_names(to, stored, options, loaded):
    model = net(user=10, item=10, new=3)
    expected = copy_of(model.state_dict())
    result = restore(model, **to, **options)
    assert list(result.loaded) == loaded
    assert set(result.left.values()) == {"excluded"}
    chosen = [key for key in expected if {key, key.removesuffix(".weight")} & set(loaded)]
    assert_same_bits(model.state_dict(), expected | {key: stored[key] for key in chosen})


def test_a_renamed_table_comes_with_its_optimizer_state(to):
    old, new = net(user=10, item=10), net(member=10, user=10)
    adams = [torch.optim.Adam(model.parameters()) for model in (old, new)]
    with trainer_hooks.attach(old, **to, optimizers=adams[:1]):
        step(old, adams[0])
    rename = {"user": "member", "tables.item": "tables.user"}
    result = restore(new, **to, rename=rename, optimizers=adams[1:])
    assert result.loaded["tables.user"] == "tables.item"
    for model, adam in zip((old, new), adams, strict=True):
        step(model, adam)
    assert all(map(torch.equal, old.parameters(), new.parameters()))


def test_a_tensor_that_is_left_gets_none_of_its_optimizer_state(to, stored):
    model = net(top=3, user=15, new=3)
    adam = torch.optim.Adam(model.parameters())
    restore(model, **to, strict=False, optimizers=[adam])
    ((parameter, state),) = adam.state.items()
    assert parameter is model["tables"]["user"].weight
    assert state["step"] == 1
    assert state["exp_avg"].any(1).tolist() == [True] * 10 + [False] * 5
    step(model, adam)


def test_a_submodule_is_found_by_itself_unless_several_fit(to, stored):
    model = net(user=10, item=10, gone=5)
    assert restore(model["top"], **to) == 7
    with pytest.raises(errors.ConflictError, match=r"could be.*rename=\{'tables.gone': ''\}"):
        restore(model["tables"]["user"], **to)
    restore(model["tables"]["user"], **to, rename={"tables.user": ""})
    restore(model["tables"], **to, exclude=["user"])
    assert_same_bits(model.state_dict(), stored)


def test_the_stored_model_can_become_a_submodule(to, stored):
    model = nn.ModuleDict({"old": net(user=10, item=10, gone=5), "head": nn.Linear(2, 1)})
    restore(model, **to, rename={"": "old"}, exclude=["head"])
    assert_same_bits(model["old"].state_dict(), stored)


@pytest.mark.parametrize(
    ("tables", "options", "error", "message"),
    [
        ({"user": 11}, {}, errors.ConflictError, r"\(11, 4\).*strict=False"),
        ({"member": 10}, {}, errors.NotFoundError, r"rename=.*'tables.user'.*exclude=.*strict=F"),
        ({"user": 10}, {"include": ["usr"]}, errors.InvalidInputError, "include names 'usr'"),
        ({"user": 10}, {"exclude": ["use"]}, errors.InvalidInputError, "exclude names 'use'"),
        ({"b": 10}, {"rename": {"b": "user"}}, errors.InvalidInputError, "maps the server's names"),
        ({"b": 10}, {"rename": {"user": "b", "item": "b"}}, errors.InvalidInputError, "both"),
        ({"user": 10}, {"rename": ["user"]}, errors.InvalidInputError, "rename takes"),
        ({"user": 10}, {"include": [3]}, errors.InvalidInputError, "include takes"),
        ({"user": 10}, {"include": []}, errors.NotFoundError, "no table"),
        ({"b": 10}, {"strict": False, "include": "b"}, errors.NotFoundError, "lacks 'tables.b'"),
        ({"user": 10}, {"snapshot": "a", "label": "b"}, errors.InvalidInputError, "not both"),
    ],
)
def test_an_error_names_the_cure_and_loads_nothing(to, stored, tables, options, error, message):
    model = net(**tables)
    before = copy_of(model.state_dict())
    with pytest.raises(error, match=message):
        restore(model, **to, **options)
    assert_same_bits(model.state_dict(), before)


def test_rows_that_the_server_lacks_keep_their_values(to, client):
    table = nn.Embedding(6, 2, sparse=True)
    with trainer_hooks.attach(table, **to, full_send=False):
        table(torch.tensor([4])).sum().backward()
        torch.optim.SGD(table.parameters(), 0.1).step()
    fresh = nn.Embedding(6, 2)
    expected = fresh.weight.detach().index_copy(0, torch.tensor([4]), table.weight[4:5])
    assert "lacks some of its rows" in restore(fresh, **to, strict=False).partial["weight"]
    assert torch.equal(fresh.weight, expected)


def test_a_running_stream_sends_what_a_warm_start_has_loaded(to, stored):
    model = net(member=12)
    with trainer_hooks.attach(model, **to, full_send=False) as stream:
        restore(model, strict=False, rename={"user": "member"})
        assert stream.verify(repair=False).unmatched
        stream.flush()
        assert stream.verify().ok


def test_a_label_restores_the_snapshot_that_it_points_at(to, client):
    first = publish(net(user=10), to, at=1, snapshot=f"{client.model}-1")
    second = publish(net(user=10), to, at=2, snapshot=f"{client.model}-2")
    client.promote(f"{client.model}-1")
    for label, at, expected in [("production", 1, first), ("latest", 2, second)]:
        model = net(user=10)
        assert restore(model, **to, label=label) == at
        assert_same_bits(model.state_dict(), expected)


def test_a_leftover_table_is_loaded_and_does_not_count_for_the_step(to, client, stored):
    newer = publish(net(user=10), to, at=9)
    assert client.table("tables.gone").leftover
    model = net(user=10, gone=5)
    assert restore(model, **to) == 9
    assert_same_bits(
        model.state_dict(), newer | {"tables.gone.weight": stored["tables.gone.weight"]}
    )
    assert restore(model, **to, include=["gone"]) == 7


def test_a_stored_name_that_shows_a_checkpoint_wrapper_still_restores(to, client):
    name = "top._checkpoint_wrapped_module.bias"
    with client.writer() as writer:
        writer.declare(
            TableSchema.for_tensor(name, [2], "float32", kind="parameter", state_key=name)
        )
        writer.put(name, [0], torch.tensor([[1.0, 2.0]]), 1)
    model = net()
    model["top"] = checkpoint_wrapper(model["top"])
    restore(model, **to, include=["bias"])
    assert model.state_dict()["top.bias"].tolist() == [1, 2]


@pytest.mark.torchrec
def test_a_collision_table_and_its_map_are_loaded_together_or_not_at_all(to):
    with trainer_hooks.attach(old := Hashed(device="cpu"), **to):
        for number in range(4):
            old(raw_ids_of_step(number)).sum().backward()
        torch.optim.SGD(old.parameters(), 0.1).step()
    new = Hashed(device="cpu")
    before = copy_of(new.state_dict())
    with pytest.raises(errors.ConflictError, match="goes only with"):
        restore(new, **to, include=["embedding_bags"], strict=False)
    assert_same_bits(new.state_dict(), before)
    restore(new.hashed, **to, include=["t"])
    assert_same_bits(new.state_dict(), old.state_dict())


def resize_sharded(to):
    old = recsys.shard(recsys.Model(), "table_wise", fused_params=recsys.ROWWISE_ADAGRAD)
    with trainer_hooks.attach(old, **to, optimizer_state=True) as stream:
        recsys.train(old, recsys.dense_optimizer(old), range(2))
        stored = recsys.flush_and_compare(stream, old)
    dist.barrier()
    shardings = {"a": "row_wise", "b": "table_wise"}  # the second rank has only new rows
    new = recsys.Model(rows={"a": 300, "b": 20})
    new = recsys.shard(new, shardings, fused_params=recsys.ROWWISE_ADAGRAD)
    before, a, b = recsys.whole(new.state_dict()), *sorted(k for k in stored if "sparse" in k)
    before[a][:101] = stored[a]
    result = restore(new, **to, strict=False)
    expected = stored | {a: before[a], b: stored[b][:20]}
    assert_same_bits(recsys.whole(new.state_dict()), expected)
    with trainer_hooks.attach(new, **to | {"model_name": to["model_name"] + "-new"}) as stream:
        recsys.flush_and_compare(stream, new)
    return result.report


@pytest.mark.torchrec
def test_sharded_tables_grow_and_shrink_and_every_rank_gets_the_same_report(ranks, to):
    first, second = ranks.run(resize_sharded, to)
    assert first == second
    assert first.count("in part") == 2


def grow_under_fsdp(to):
    model = fsdp.Tower()
    model.items = nn.Embedding(40, 6)
    fsdp.fully_shard(model, mesh=fsdp.init_device_mesh("cpu", (2,)))
    adam = torch.optim.Adam(model.parameters())
    restore(model, **to, strict=False, optimizers=[adam])
    rows = fsdp.whole(model)["items.weight"][:11]
    fsdp.train(model, adam, [30])
    return rows, adam.state[model.items.weight]["step"].item()


def test_a_rank_with_only_new_rows_gets_optimizer_state_that_it_can_step(ranks, to):
    stored = publish(fsdp.Tower(), to)
    for rows, steps in ranks.run(grow_under_fsdp, to):
        assert (rows.tolist(), steps) == (stored["items.weight"].tolist(), 2)
