"""What torch.save, torch.distributed.checkpoint and numpy.savez write, and export's way back."""

import argparse
import json
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

from ps_core import limits
from ps_core.arrays import as_array
from ps_tools.formats.tensors import dcp_writer
from ps_tools.formats.tensors.blocks import boxes
from tests.support.importing import IDS, MATRIX, NUMBERED, ROWS, imported, refusal, rows_by_id
from tests.support.inspecting import ADAGRAD, Inspector, contents, fill, stored

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def state_dict():
    generator = torch.Generator().manual_seed(0)
    base = torch.rand(9, 6, generator=generator)
    return {
        "item.weight": torch.nn.Parameter(torch.rand(50, 8, generator=generator)),
        "half.weight": base.bfloat16(),
        "view.weight": base[2:8:2, 1:],
        "transposed.weight": base.T,
        "expanded": base[0].expand(3, 2, 6),
        "conv.weight": torch.rand(2, 3, 4, 5, generator=generator),
        "long": torch.arange(5000),
        "calls": torch.tensor(7),
        "mask": base > 0.5,
        "empty": torch.zeros(0, 4),
    }


def bits(tensors):
    arrays = {key: as_array(value) for key, value in tensors.items()}
    return {key: (array.dtype, array.shape, array.tobytes()) for key, array in arrays.items()}


def on_server(client):
    return bits({t.state_key: t.to_tensor(stored(client, t.name).rows) for t in client.tables()})


def save(form, state, path):
    if form == "torch.save":
        torch.save(state, path)
    else:
        dcp.save(state, checkpoint_id=path, no_dist=True)
    return path


class Runs:
    """Makes a folder if it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


either_form = pytest.mark.parametrize("form", ["torch.save", "dcp"])


def test_boxes_hold_any_stretch_of_a_tensor_in_order():
    tensor = np.arange(24).reshape(2, 3, 4)
    for start in range(25):
        for stop in range(start, 25):
            found = [
                number
                for corner, shape in boxes(tensor.shape, start, stop)
                for number in tensor[tuple(map(slice, corner, np.add(corner, shape)))].flat
            ]
            assert found == list(range(start, stop))


@either_form
def test_every_tensor_arrives_bit_for_bit(client, tmp_path, monkeypatch, form):
    monkeypatch.setattr(limits, "BATCH_BYTES", 500)
    Inspector(client).text("import", save(form, state_dict(), tmp_path / "saved"))
    assert on_server(client) == bits(state_dict())


@either_form
def test_of_a_jobs_state_the_model_is_taken(client, tmp_path, form):
    moments = {"state": {"t.weight": {"exp_avg": torch.ones(4, 3)}}}
    job = {"app": {"model": {"t.weight": torch.tensor(MATRIX)}, "optim": moments}, "step": 3}
    result = Inspector(client).run("import", save(form, job, tmp_path / "saved"))
    assert "under 'app.model.'" in result.stderr and "'app.optim', 'step'" in result.stderr
    assert on_server(client) == bits({"t.weight": MATRIX})


@either_form
def test_one_of_several_models_is_chosen_by_its_prefix(client, tmp_path, form):
    models = {n: {"model": {"t.weight": torch.tensor(MATRIX) * k}} for n, k in (("a", 2), ("b", 1))}
    path = save(form, models, tmp_path / "saved")
    assert "several models" in refusal(client, path)
    assert "no tensor under 'c.'" in refusal(client, path, "--prefix", "c")
    assert imported(client, path, "--prefix", "b.model") == NUMBERED


@either_form
def test_a_flipped_bit_is_noticed(client, tmp_path, form):
    path = save(form, {"t": torch.tensor(MATRIX)}, tmp_path / "saved")
    file = path if path.is_file() else path / "__0_0.distcp"
    file.write_bytes(file.read_bytes().replace(MATRIX.tobytes(), (MATRIX + 1).tobytes()))
    assert "is damaged" in refusal(client, path)


@either_form
def test_a_file_that_was_cut_short_is_refused(client, tmp_path, form):
    path = save(form, {"t": torch.tensor(MATRIX)}, tmp_path / "saved")
    file = path if path.is_file() else path / "__0_0.distcp"
    file.write_bytes(file.read_bytes()[:-200])
    assert "cut short" in refusal(client, path)


@either_form
def test_without_torch_the_extra_is_named(client, tmp_path, monkeypatch, form):
    path = save(form, {"t": torch.tensor(MATRIX)}, tmp_path / "saved")
    monkeypatch.delitem(sys.modules, "ps_tools.formats.tensors.torch_reader", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "raw-embedding-streaming[cpu]" in refusal(client, path)


def test_a_lone_tensor_is_named_after_its_file(client, tmp_path):
    torch.save(torch.tensor(MATRIX), tmp_path / "item.pt")
    Inspector(client).text("import", tmp_path / "item.pt")
    assert rows_by_id(client, "item") == NUMBERED


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (argparse.Namespace(), "pickled 'argparse.Namespace'"),
        (torch.ones(2, 2, device="meta"), "meta device"),
        (torch.ones(2, dtype=torch.complex64), "is complex64"),
    ],
)
def test_what_is_no_plain_tensor_is_refused_by_name(client, tmp_path, value, said):
    torch.save({"t": torch.tensor(MATRIX), "odd": value}, tmp_path / "m.pt")
    assert said in refusal(client, tmp_path / "m.pt")


def test_an_archive_that_was_zipped_anew_is_not_misread(client, tmp_path):
    torch.save({"a": torch.tensor(MATRIX), "b": -torch.tensor(MATRIX)}, tmp_path / "m.pt")
    with zipfile.ZipFile(tmp_path / "m.pt") as old, zipfile.ZipFile(tmp_path / "n.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert "zipped anew" in refusal(client, tmp_path / "n.pt")


def test_no_file_runs_code(client, tmp_path):
    code = Runs(proof := tmp_path / "proof")
    torch.save({"t": code}, tmp_path / "new.pt")
    torch.save({"t": code}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    np.savez(tmp_path / "a.npz", t=np.array([code]))
    (save("dcp", {"t": torch.ones(2)}, tmp_path / "dcp") / ".metadata").write_bytes(
        pickle.dumps(code)
    )
    causes = {"new.pt": "run code", "old.pt": "before 1.6", "a.npz": "object", "dcp": "run code"}
    for name, said in causes.items():
        assert said in refusal(client, tmp_path / name)
    objects = save("dcp", {"t": torch.tensor(MATRIX), "loader": code}, tmp_path / "objects")
    assert imported(client, objects) == NUMBERED
    assert not proof.exists()


def test_a_checkpoint_whose_save_did_not_end_is_refused(client, tmp_path):
    (save("dcp", {"t": torch.ones(2)}, tmp_path) / ".metadata").unlink()
    assert "has no .metadata" in refusal(client, tmp_path)


def ranks_files(folder, corners):
    """Quarters of the matrix, as HuggingFaceStorageWriter saves them."""
    for rank, (row, column) in enumerate(corners, 1):
        block = MATRIX[row : row + 2, column : column + 2].copy()
        sharding = json.dumps({"t.weight": {"saved_offsets": [row, column]}})
        path = folder / f"shard-{rank:05}-model-00001-of-00001.safetensors"
        save_file({"t.weight": block}, path, {"DCP_SHARDING_INFO": sharding})
    return path


def test_blocks_in_safetensors_are_put_together(client, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_BYTES", 90)
    last = ranks_files(tmp_path, [(2, 2), (0, 0), (2, 0), (0, 2)])
    assert "give its folder" in refusal(client, last)
    assert imported(client, tmp_path) == NUMBERED


@pytest.mark.parametrize(
    "corners", [[(2, 0), (2, 2)], [(0, 0), (0, 2), (2, 2), (0, 0)]], ids=["gap", "overlap"]
)
def test_blocks_that_do_not_tile_their_tensor_are_refused(client, tmp_path, corners):
    ranks_files(tmp_path, corners)
    assert "exactly once" in refusal(client, tmp_path, "--files", len(corners))


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_the_arrays_of_a_npz_file_arrive_in_any_order_of_bytes(client, tmp_path, savez):
    arrays = {"a": MATRIX, "b": np.asfortranarray(MATRIX), "c": MATRIX.astype(">f4")}
    savez(tmp_path / "m.npz", **arrays, bias=MATRIX[0])
    Inspector(client).text("import", tmp_path / "m.npz")
    assert on_server(client) == bits({**dict.fromkeys("abc", MATRIX), "bias": MATRIX[0]})


def test_an_array_of_ids_beside_a_matrix_names_its_rows(client, tmp_path):
    np.savez(tmp_path / "m.npz", item_ids=IDS, vectors=MATRIX)
    assert imported(client, tmp_path / "m.npz", "--name", "item") == ROWS
    assert [table.name for table in client.tables()] == ["item"]


def test_an_array_that_may_hold_ids_is_asked_about(client, tmp_path):
    torch.save({"items": torch.tensor(IDS), "t": torch.tensor(MATRIX)}, path := tmp_path / "m.pt")
    assert "--id-column" in refusal(client, path)
    assert imported(client, path, "--id-column", "items") == ROWS
    assert imported(client, path, "t", "--row-numbers", "--replace") == NUMBERED


def test_torch_loads_an_exported_checkpoint(client, tmp_path, monkeypatch):
    monkeypatch.setattr(dcp_writer, "_CHUNK_BYTES", 100)
    monkeypatch.setattr(limits, "BATCH_BYTES", 500)
    Inspector(client).text("import", save("torch.save", state_dict(), tmp_path / "m.pt"))
    Inspector(client).text("export", tmp_path / "out", "--format", "dcp", "--prefix", "model")
    loaded = {key: torch.zeros(v.shape, dtype=v.dtype) for key, v in state_dict().items()}
    dcp.load({"model": loaded}, checkpoint_id=tmp_path / "out", no_dist=True)
    assert bits(loaded) == bits(state_dict())


def test_an_exported_checkpoint_imports_with_its_state(client, tmp_path):
    batch = fill(client, "t", IDS, dtype="bfloat16", step=5, state=ADAGRAD, raw_ids=True)
    schema = client.table("t").schema
    Inspector(client).text(
        "export", tmp_path / "out", "--format", "dcp", "--state", "--prefix", "x"
    )
    client.drop_table("t")
    Inspector(client).text("import", tmp_path / "out")
    assert (client.table("t").schema, client.progress().step) == (schema, 5)
    assert contents(stored(client, "t")) == contents(batch)
