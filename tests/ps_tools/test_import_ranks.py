"""Folders in which each rank saved its own files, so that nothing lists them all."""

import json

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

from tests.support.importing import imported, refusal
from tests.support.inspecting import Inspector

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def table(rows):
    return torch.arange(rows * 2.0).reshape(rows, 2)


def numbered(rows):
    return dict(enumerate(table(rows).tolist()))


def save_by_rows(folder, shares, part=1, parts=1):
    """The files of HuggingFaceStorageWriter, for a table of which each rank has so many rows."""
    paths, first, key = [], 0, f"t{part}.weight"
    for rank, share in enumerate(table(sum(shares)).split(shares), 1):
        paths.append(folder / f"shard-{rank:05}-model-{part:05}-of-{parts:05}.safetensors")
        sharding = json.dumps({key: {"saved_offsets": [first, 0]}})
        save_file({key: share.numpy()}, paths[-1], {"DCP_SHARDING_INFO": sharding})
        first += len(share)
    return paths


@pytest.mark.parametrize("shares", [[4, 4], [5, 4], [4, 4, 4, 3], [8] * 7 + [5]], ids=str)
def test_a_folder_without_its_last_rank_is_refused(client, tmp_path, shares):
    save_by_rows(tmp_path, shares)[-1].unlink()
    line = refusal(client, tmp_path)
    assert f"rank {len(shares) - 2} was the job's last; pass --files" in line


def test_a_short_share_that_more_ranks_would_also_leave_proves_nothing(client, tmp_path):
    save_by_rows(tmp_path, [2, 2, 1])  # and a fourth rank may have had other tables
    assert "rank 2 was the job's last" in refusal(client, tmp_path)


@pytest.mark.parametrize("shares", [[4, 4], [5, 4], [34, 34, 32]], ids=str)
def test_a_whole_folder_imports(client, tmp_path, shares):
    save_by_rows(tmp_path, shares)
    assert imported(client, tmp_path) == numbered(sum(shares))


def test_a_folder_that_may_be_short_never_imports_in_silence(client, tmp_path):
    save_by_rows(tmp_path, [4, 4, 4])[-1].unlink()  # What is left equals a save by two ranks.
    assert "If the job had more than 2" in Inspector(client).run("import", tmp_path).stderr


def test_a_rank_that_lacks_one_part_of_the_model_is_named(client, tmp_path):
    save_by_rows(tmp_path, [4, 4], part=1, parts=2)
    save_by_rows(tmp_path, [4, 4], part=2, parts=2)[-1].unlink()
    assert "none of rank 1 for part 2 of 2" in refusal(client, tmp_path)


def test_renamed_files_of_ranks_are_counted_too(client, tmp_path):
    for rank, path in enumerate(save_by_rows(tmp_path, [4, 4, 4])):
        path.rename(tmp_path / f"rank{rank}.safetensors")
    assert "pass --files" in refusal(client, tmp_path)
    assert imported(client, tmp_path, "--files", 3) == numbered(12)


def test_the_count_of_files_exposes_a_loss(client, tmp_path):
    save_by_rows(tmp_path, [4, 4, 4])[-1].unlink()
    assert "--files says 3" in refusal(client, tmp_path, "--files", 3)


@pytest.mark.parametrize("shares", [[8], [4, 4], [34, 34, 32]], ids=str)
def test_a_whole_folder_imports_with_the_count_of_its_files(client, tmp_path, shares):
    save_by_rows(tmp_path, shares)
    assert imported(client, tmp_path, "--files", len(shares)) == numbered(sum(shares))


def test_a_consolidated_folder_needs_no_count(client, tmp_path):
    writer = dcp.HuggingFaceStorageWriter(
        str(tmp_path), save_distributed=True, enable_consolidation=True
    )
    dcp.save({"t.weight": table(8)}, storage_writer=writer, no_dist=True)
    assert imported(client, tmp_path) == numbered(8)


def test_files_of_two_saves_are_refused(client, tmp_path):
    save_by_rows(tmp_path, [4, 4])
    save_by_rows(tmp_path, [4, 4], part=2, parts=2)
    assert "files of one save" in refusal(client, tmp_path)


def test_numbered_files_without_an_index_must_all_be_there(client, tmp_path):
    save_file({"t": np.ones(2, np.float32)}, tmp_path / "model-00001-of-00002.safetensors")
    assert "only 1 of the files model-*-of-00002" in refusal(client, tmp_path)


def test_an_index_that_counts_more_bytes_than_its_files_hold_is_refused(client, tmp_path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path))
    dcp.save({"t.weight": table(8)}, storage_writer=writer, no_dist=True)
    assert imported(client, tmp_path) == numbered(8)
    sharding = {"DCP_SHARDING_INFO": json.dumps({"t.weight": {"saved_offsets": [0, 0]}})}
    save_file(
        {"t.weight": table(4).numpy()}, file := next(tmp_path.glob("*.safetensors")), sharding
    )
    for path in (tmp_path, file):
        assert "counts 64 bytes of tensors, but its files hold 32" in refusal(client, path)


def save_as_rank(folder, rank, key):
    """The metadata of a rank that saves without collectives, and whose model has this one table."""
    dcp.save({key: table(8)}, checkpoint_id=folder / "own", no_dist=True)
    (folder / "own" / ".metadata").rename(folder / f"__{rank}.metadata")
    (folder / "own" / "__0_0.distcp").rename(folder / "__0_0.distcp")


@pytest.mark.parametrize(
    "keys", [{0: "t"}, {0: "t", 1: "u"}, {0: "t", 2: "t"}], ids=["one rank", "stages", "a gap"]
)
def test_metadata_that_leaves_room_for_other_ranks_tensors_is_refused(client, tmp_path, keys):
    for rank, key in keys.items():
        save_as_rank(tmp_path, rank, key)
    assert "further tensors; pass --files" in refusal(client, tmp_path)


def test_a_rank_that_left_data_without_metadata_is_missed(client, tmp_path):
    for rank in range(2):
        save_as_rank(tmp_path, rank, "t")
    assert imported(client, tmp_path) == numbered(8)
    (tmp_path / "__2_0.distcp").touch()
    assert "pass --files" in refusal(client, tmp_path, "--replace")
