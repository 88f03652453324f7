import functools
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from ps_client import Client, TableSchema, errors
from ps_client.sources.fleet import FleetSource
from ps_client.sources.source import Digest
from ps_tools.formats.columns import parquet_writer
from ps_tools.formats.export import export_model
from ps_tools.formats.hints import Hints
from ps_tools.formats.kinds import Format
from ps_tools.formats.paths import open_path
from tests.support.inspecting import ADAGRAD, ODD_IDS, Inspector, contents, fill, stored
from tests.support.servers import wait_until

TARGETS = {"safetensors": ["model.safetensors"], "parquet": ["model", "--format", "parquet"]}


def export_arguments(folder, format_):
    name, *options = TARGETS[format_]
    return ["export", folder / name, *options]


@pytest.mark.parametrize("format_", TARGETS)
def test_every_kind_of_table_makes_the_round_trip_bit_for_bit(any_client, tmp_path, format_):
    schemas = {
        "unbounded": (ODD_IDS, {"state": ADAGRAD}),
        "mch": (range(40), {"num_rows": 40, "raw_ids": True, "state_key": "m.weight"}),
        "gaps": ([3, 7], {"num_rows": 10, "dtype": "float16", "dim": 3}),
        "../brain float": (range(5), {"num_rows": 5, "dtype": "bfloat16", "dim": 1}),
        "several batches": (range(200), {"num_rows": 200, "dim": 4096}),
        "empty": ([], {"raw_ids": True, "state": ADAGRAD}),
        "flags": (range(3), {"num_rows": 3, "dtype": "bool", "kind": "buffer", "dim": 3}),
        "cube": (range(2), {"num_rows": 2, "dtype": "int64", "kind": "pool", "shape": (2, 2, 2)}),
        "adam": ([0], {"num_rows": 1, "dtype": "float64", "kind": "optimizer", "dim": 1}),
    }
    written = {n: fill(any_client, n, ids, step=6, **rest) for n, (ids, rest) in schemas.items()}
    inspect = Inspector(any_client)
    arguments = export_arguments(tmp_path, format_)
    assert "at one step (6)" in inspect.text(*arguments, "--state")
    assert [path.name for path in tmp_path.iterdir()] == [arguments[1].name]
    with Client(any_client.address, any_client.model + "-new") as new:
        report = Inspector(new).json("import", arguments[1])
        assert report["rows"] == sum(map(len, written.values()))
        assert [t.schema for t in new.tables()] == [t.schema for t in any_client.tables()]
        for name, batch in written.items():
            assert contents(stored(new, name)) == contents(batch), name
        assert new.get("mch", [written["mch"].raw_ids[9]], by_raw_id=True).ids.tolist() == [9]
        assert (new.progress().step, new.progress().settled) == (6, True)
        assert not any(table.loading for table in new.tables())


def test_a_trained_model_loads_with_torch_and_safetensors_alone(client, tmp_path):
    import torch
    from safetensors.torch import load_file as load_tensors
    from torch import nn

    import trainer_hooks

    def build():
        bags = nn.EmbeddingBag(50, 8)
        model = nn.Sequential(bags, nn.Linear(8, 5000), nn.BatchNorm1d(5000))
        model.register_buffer("half_scale", torch.rand(3).bfloat16())
        return model

    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    stream = trainer_hooks.attach(model, client.address, model_name=client.model)
    model(torch.randint(50, (4, 3))).square().sum().backward()
    optimizer.step()
    stream.close()
    path = tmp_path / "model.safetensors"
    Inspector(client).text("export", path)
    fresh = build()
    fresh.load_state_dict(load_tensors(path), strict=True)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    with Client(client.address, client.model + "-new") as new:
        Inspector(new).text("import", path)
        for table in client.tables():
            assert (
                stored(new, table.name).rows.tobytes() == stored(client, table.name).rows.tobytes()
            )


def test_a_plain_export_holds_only_values_and_the_ids_that_positions_cannot_say(client, tmp_path):
    mch = fill(client, "mch", range(4), num_rows=4, raw_ids=True, state=ADAGRAD)
    gaps = fill(client, "gaps", [1, 3], num_rows=4)
    fill(client, "adam", [0], num_rows=1, kind="optimizer")
    result = Inspector(client).run("export", tmp_path / "m.safetensors")
    assert "raw ids were left out" in result.stderr and "only 2 of its 4 rows" in result.stderr
    assert {
        key: value.tolist() for key, value in load_file(tmp_path / "m.safetensors").items()
    } == {
        "mch.weight": mch.rows.tolist(),
        "gaps.weight": gaps.rows.tolist(),
        "gaps.weight:ids": [1, 3],
    }


def test_a_parquet_file_reads_with_pyarrow_alone(client, tmp_path):
    batch = fill(client, "ebc.user", ODD_IDS, dtype="bfloat16")
    fill(client, "item", [1])
    assert "one table" in Inspector(client).error("export", tmp_path / "t.parquet")
    Inspector(client).text("export", tmp_path / "t.parquet", "user")
    assert pq.read_table(tmp_path / "t.parquet").to_pydict() == {
        "id": ODD_IDS,
        "step": batch.steps.tolist(),
        "values": batch.rows.astype(np.float32).tolist(),
    }


def test_export_refuses_a_loading_table_but_reads_a_snapshot(client, tmp_path):
    batch = fill(client, "t", range(3), num_rows=3)
    client.create_snapshot("s")
    path = tmp_path / "m.safetensors"
    with client.writer() as writer:
        writer.declare(TableSchema("t", 4, num_rows=3), replace=True)
        writer.put("t", [0], [[0.0] * 4])
        wait_until(lambda: client.table("t").loading)
        assert "loading" in Inspector(client).error("export", path)
        assert not list(tmp_path.iterdir())
        Inspector(client).text("export", path, "--snapshot", "s")
        writer.end_replace("t")
    assert load_file(path)["t.weight"].tolist() == batch.rows.tolist()


@pytest.mark.parametrize("format_", TARGETS)
@pytest.mark.parametrize("change", ["set", "add", "delete"])
def test_a_table_that_changes_meanwhile_is_noticed_and_leaves_no_file(
    client, tmp_path, format_, change
):
    fill(client, "t", range(10))

    def meter(phase, total):
        if phase == "Writing rows":
            with client.writer() as writer:
                if change == "delete":
                    writer.delete("t", [3])
                else:
                    writer.put("t", [3 if change == "set" else 99], [[0.0] * 4])
        return lambda done: None

    path = export_arguments(tmp_path, format_)[1]
    with pytest.raises(errors.NotReadyError, match="changed while it was read"):
        export_model(FleetSource.of(client), path, Format(format_), meter, overwrite=False)
    assert not list(tmp_path.iterdir())


def test_an_interrupted_export_leaves_the_old_file(client, tmp_path):
    fill(client, "t", range(10))
    path = tmp_path / "m.safetensors"
    path.write_text("old")

    def interrupt(done):
        if done == 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        format_ = Format.SAFETENSORS
        export_model(FleetSource.of(client), path, format_, lambda *_: interrupt, overwrite=True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_export_replaces_a_file_only_when_forced_and_never_a_folder(client, tmp_path):
    fill(client, "t", [1])
    inspect, path = Inspector(client), tmp_path / "m.safetensors"
    path.write_text("old")
    assert "--force" in inspect.error("export", path)
    assert "exists" in inspect.error("export", tmp_path, "--format", "parquet", "--force")
    assert "cannot write" in inspect.error("export", tmp_path / "absent" / "m.safetensors")
    assert "--format" in inspect.error("export", tmp_path / "m.bin")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
    inspect.text("export", path, "--force")
    assert "t.weight" in load_file(path)


def test_48_mib_pass_through_files_in_half_that_memory(client, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_writer, "_GROUP_BYTES", 2 << 20)
    written = Digest().plus(fill(client, "t", range(3072), dim=4096, num_rows=3072))
    system = pa.default_memory_pool()
    arrow = pa.proxy_memory_pool(system)
    pa.set_memory_pool(arrow)
    tracemalloc.start()
    try:
        for path in (tmp_path / "t.safetensors", tmp_path / "t.parquet"):
            Inspector(client).text("export", path)
            batches = open_path(str(path), Hints()).rows("t")
            assert functools.reduce(Digest.plus, batches, Digest()) == written
            path.unlink()
        peak = tracemalloc.get_traced_memory()[1] + arrow.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(system)
        client.drop_table("t")
    assert peak < 24 << 20


def test_export_and_copy_read_the_snapshot_that_a_label_points_at(any_client, tmp_path):
    inspect, path = Inspector(any_client), tmp_path / "m.safetensors"
    approved = fill(any_client, "t", range(3), num_rows=3)
    assert "latest" in inspect.error("export", path, "--label", "latest")
    any_client.create_snapshot("s")
    fill(any_client, "t", range(3), num_rows=3, step=2, seed=1)
    assert "snapshot 's', is at one step (1)" in inspect.text("export", path, "--label", "latest")
    assert load_file(path)["t.weight"].tolist() == approved.rows.tolist()
    with Client(any_client.address, any_client.model + "-new") as new:
        assert inspect.json("copy", "--label", "latest", "--to-model", new.model)["snapshot"] == "s"
        assert contents(stored(new, "t")) == contents(approved)


def test_a_leftover_table_is_left_out_of_a_label_and_never_counts_towards_the_step(
    client, tmp_path
):
    for name, step in (("old", 9), ("new", 4)):
        with client.writer(whole_model=True) as writer:
            for each in (name, "both"):
                writer.declare(TableSchema(each, 2, num_rows=1))
                writer.put(each, [0], np.ones((1, 2), np.float32), step)
    client.create_snapshot("s")
    inspect, path = Inspector(client), tmp_path / "m.safetensors"
    for options, tables, step, warning in (
        (["--snapshot", "s"], {"old", "new", "both"}, 4, "such as 'old' (1 in all), are included"),
        (["--label", "latest"], {"new", "both"}, 4, "such as 'old' (1 in all), are left out"),
        (["--label", "latest", "old"], {"old"}, 9, ""),
    ):
        done = inspect.run("export", path, "--force", *options)
        assert f"is at one step ({step})" in done.stdout and warning in done.stderr
        assert load_file(path).keys() == {f"{name}.weight" for name in tables}
    assert list(tmp_path.iterdir()) == [path]
