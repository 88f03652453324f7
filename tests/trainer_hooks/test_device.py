"""Marking and reading rows. The GPU's way of marking runs on the CPU too; see also tests/cuda."""

import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import trainer_hooks
from ps_client import errors
from ps_core.arrays import as_array
from tests.support import parts
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.capture import row_hashes
from trainer_hooks.capture.dirty_rows import DeviceRows, HostRows

CPU = torch.device("cpu")
each_kind = pytest.mark.parametrize("kind", [HostRows, DeviceRows])


def dirty_rows(kind, sizes, clock=None):
    return HostRows(sizes) if kind is HostRows else DeviceRows(sizes, CPU, clock or StepClock())


@each_kind
@pytest.mark.parametrize("repeats", [1, 3])
@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(0, 4))), min_size=1, max_size=5))
def test_each_features_ids_mark_its_own_table(kind, repeats, features):
    dirty = dirty_rows(kind, [5, 5, 5])
    indices = torch.tensor([i for _, ids in features for i in ids], dtype=torch.int32)
    bounds = torch.tensor(np.cumsum([0, *(len(ids) for _, ids in features)]))
    starts = torch.tensor([dirty.starts[table] for table, _ in features])
    for _ in range(repeats):
        dirty.mark_features(indices, bounds, starts)
    indices.zero_()  # the caller's buffer is its own again
    for table in range(3):
        expected = {i for owner, ids in features if owner == table for i in ids}
        assert dirty.start_take(table)().tolist() == sorted(expected)
    assert [len(dirty.start_take(table)()) for table in range(3)] == [0, 0, 0]


def test_marking_needs_no_value_on_the_host():
    """Meta tensors have no values, so any operation that would wait for a GPU fails on them."""
    meta = torch.device("meta")
    indices, bounds, starts = (torch.zeros(n, dtype=torch.int64, device=meta) for n in (9, 3, 2))
    dirty = DeviceRows([5, 5], meta, StepClock())
    dirty.mark_features(indices, bounds, starts)
    take = dirty.start_take(0)
    with pytest.raises(TypeError, match="meta"):
        take()  # which does need them


@each_kind
def test_rows_are_marked_by_flags_and_a_stray_marks_no_row_that_a_table_lacks(kind):
    dirty, flags = dirty_rows(kind, [3, 2000]), torch.tensor([True, False, True])
    dirty.mark_where(1, slice(510, 513), flags)
    dirty.mark_where(1, torch.tensor([1999, 7, 0]), flags)
    dirty.mark_features(torch.tensor([-9, 4, 1 << 40]), torch.tensor([0, 3]), torch.tensor([0]))
    assert [dirty.start_take(table)().tolist() for table in (0, 1)] == [[0], [0, 510, 512, 1999]]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("device", ["host", "gpu"])
def test_rows_have_equal_hashes_only_if_they_are_equal(dtype, device):
    def hashes(*values):
        if device == "gpu":
            return row_hashes._hash(list(values)).tolist()
        return row_hashes._hash_on_host(list(map(as_array, values))).tolist()

    flat = torch.randint(-1, 2, (8001,), generator=torch.Generator().manual_seed(0)).to(dtype)
    rows, state = flat[1:].view(1000, 8)[:, :4], flat[1:2001].view(1000, 2)  # strided; unaligned
    found = hashes(rows, state)
    assert found == hashes(rows.clone(), state.clone())
    contents = list(map(tuple, torch.cat((rows, state), 1).tolist()))
    assert len(set(found)) == len(set(contents)) == len(set(zip(found, contents, strict=True)))


@each_kind
def test_no_mark_is_lost_to_a_take_that_runs_beside_it(kind):
    clock, count = StepClock(), 1 << 21
    dirty, taken = dirty_rows(kind, [count], clock), []
    batches = torch.randperm(count, generator=torch.Generator().manual_seed(0)).view(512, -1)

    def train():
        for batch in batches:
            with clock.changing():
                dirty.mark(batch)
            time.sleep(0)

    training = threading.Thread(target=train)
    training.start()
    while training.is_alive():
        taken.append(dirty.start_take(0)())
    taken.append(dirty.start_take(0)())
    assert np.array_equal(np.sort(np.concatenate(taken)), np.arange(count))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_rows_are_read_and_written_by_global_id(dtype):
    parts.check_reads_and_writes("cpu", dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.uint8])
def test_a_scan_finds_any_flipped_bit(dtype):
    parts.check_scan("cpu", dtype)


@pytest.mark.parametrize(
    ("backends", "device"), [("cuda:nccl", "meta"), ("cpu:gloo,cuda:nccl", "cpu")]
)
def test_ranks_talk_on_a_device_that_their_group_has(monkeypatch, backends, device):
    class Group:
        bound_device_id = torch.device("meta")  # it stands in for the GPU

    def all_gather(gathered, tensor, group):
        raise LookupError(tensor.device.type)

    monkeypatch.setattr(dist, "get_rank", lambda group: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(dist, "all_gather", all_gather)
    with pytest.raises(LookupError, match=device):
        Ranks(Group()).gather("run")


def test_capturing_an_update_in_a_cuda_graph_is_refused(to, monkeypatch):
    model = torch.nn.Linear(2, 1)
    with trainer_hooks.attach(model, **to), monkeypatch.context() as patch:
        loss = model(torch.ones(2)).sum()
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(errors.InvalidInputError, match="CUDA graph"):
            loss.backward()
