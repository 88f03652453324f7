"""Folders in which each rank saved its own files, so that nothing lists them all."""

import json

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

from tests.support.importing import imported, refusal
from tests.support.inspecting import Inspector


def table(rows):
    return torch.arange(rows * 2.0).reshape(rows, 2)


def numbered(rows):
    return dict(enumerate(table(rows).tolist()))


def save_by_rows(folder, rows, ranks, part=1, parts=1):
    """The files of HuggingFaceStorageWriter, for a table that is cut as a DTensor is."""
    paths, first, key = [], 0, f"t{part}.weight"
    for rank, share in enumerate(table(rows).chunk(ranks), 1):
        paths.append(folder / f"shard-{rank:05}-model-{part:05}-of-{parts:05}.safetensors")
        sharding = json.dumps({key: {"saved_offsets": [first, 0]}})
        save_file({key: share.numpy()}, paths[-1], {"DCP_SHARDING_INFO": sharding})
        first += len(share)
    return paths


@pytest.mark.parametrize(("rows", "ranks"), [(8, 2), (9, 2), (16, 4), (15, 4), (61, 8)])
def test_a_folder_without_its_last_rank_is_refused(client, tmp_path, rows, ranks):
    save_by_rows(tmp_path, rows, ranks)[-1].unlink()
    assert f"--files {ranks - 1} if the save wrote no more" in refusal(client, tmp_path)


def test_a_short_share_that_more_ranks_would_also_leave_proves_nothing(client, tmp_path):
    save_by_rows(tmp_path, 5, 4)  # 2, 2 and 1 rows, and the fourth rank may have had other tables
    assert "rank 2 was the job's last" in refusal(client, tmp_path)


@pytest.mark.parametrize(("rows", "ranks"), [(8, 2), (9, 2), (100, 3)])
def test_a_whole_folder_imports(client, tmp_path, rows, ranks):
    save_by_rows(tmp_path, rows, ranks)
    assert imported(client, tmp_path) == numbered(rows)


def test_a_folder_that_may_be_short_never_imports_in_silence(client, tmp_path):
    save_by_rows(tmp_path, 12, 3)[-1].unlink()  # What is left equals a save of 8 rows by two ranks.
    assert "If the job had more than 2" in Inspector(client).run("import", tmp_path).stderr


def test_the_count_of_files_exposes_any_loss(client, tmp_path):
    save_by_rows(tmp_path, 12, 3)[-1].unlink()
    assert "--files says 3" in refusal(client, tmp_path, "--files", 3)


def test_the_count_of_files_settles_a_doubt(client, tmp_path):
    save_by_rows(tmp_path, 12, 3)
    assert imported(client, tmp_path, "--files", 3) == numbered(12)


def test_a_rank_that_lacks_one_part_of_the_model_is_named(client, tmp_path):
    save_by_rows(tmp_path, 8, 2, part=1, parts=2)
    save_by_rows(tmp_path, 8, 2, part=2, parts=2)[-1].unlink()
    assert "none of rank 1 for part 2 of 2" in refusal(client, tmp_path)


def test_files_of_two_saves_are_refused(client, tmp_path):
    save_by_rows(tmp_path, 8, 2)
    save_by_rows(tmp_path, 8, 2, part=2, parts=2)
    assert "files of one save" in refusal(client, tmp_path)


def test_numbered_files_without_an_index_must_all_be_there(client, tmp_path):
    save_file({"t": np.ones(2, np.float32)}, tmp_path / "model-00001-of-00002.safetensors")
    assert "only 1 of the files model-*-of-00002" in refusal(client, tmp_path)


def test_an_index_that_counts_more_bytes_than_its_files_hold_is_refused(client, tmp_path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path))
    dcp.save({"t.weight": table(8)}, storage_writer=writer, no_dist=True)
    assert imported(client, tmp_path) == numbered(8)
    sharding = {"DCP_SHARDING_INFO": json.dumps({"t.weight": {"saved_offsets": [0, 0]}})}
    save_file({"t.weight": table(4).numpy()}, next(tmp_path.glob("*.safetensors")), sharding)
    assert "counts 64 bytes of tensors, but its files hold 32" in refusal(client, tmp_path)


def test_one_ranks_metadata_does_not_pass_for_a_whole_checkpoint(client, tmp_path):
    dcp.save({"t.weight": table(8)}, checkpoint_id=tmp_path, no_dist=True)
    (tmp_path / ".metadata").rename(tmp_path / "__0.metadata")
    assert "--files 1" in refusal(client, tmp_path)
