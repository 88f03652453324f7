"""Marking and reading rows, on the CPU and, where there is one, on a GPU."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.device import Device, DirtyRows
from trainer_hooks.base.options import StreamOptions
from trainer_hooks.base.part import Binding
from trainer_hooks.capture.tensor_part import ScannedPart, TensorPart, Tensors

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def part_of(kind, rows, first=0):
    binding = Binding(StepClock(), StreamOptions(), ExitStack())
    schema = binding.schema("t", rows.shape[1], rows.dtype, first + len(rows), kind="pool")
    return kind(schema, binding, lambda _: Tensors(rows), first=first), binding.clock


@pytest.mark.parametrize("repeats", [1, 3])
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(0, 4))), min_size=1, max_size=5))
def test_each_features_ids_mark_its_own_table(repeats, features):
    dirty = DirtyRows([5, 5, 5], Device(torch.device("cpu")))
    indices = torch.tensor([i for _, ids in features for i in ids], dtype=torch.int32)
    bounds = torch.tensor(np.cumsum([0, *(len(ids) for _, ids in features)]))
    starts = torch.tensor([5 * table for table, _ in features])
    for _ in range(repeats):
        dirty.mark_features(indices, bounds, starts)
    indices.zero_()  # the caller's buffer is its own again
    for table in range(3):
        expected = {i for owner, ids in features if owner == table for i in ids}
        assert dirty.take(table).tolist() == sorted(expected)
    assert [len(dirty.take(table)) for table in range(3)] == [0, 0, 0]


def test_marking_needs_no_value_on_the_host():
    """Meta tensors have no values, so any operation that would wait for a GPU fails on them."""
    meta = torch.device("meta")
    indices, bounds, starts = (torch.zeros(n, dtype=torch.int64, device=meta) for n in (9, 3, 2))
    dirty = DirtyRows([5, 5], Device(meta))
    dirty.mark_features(indices, bounds, starts)
    with pytest.raises(RuntimeError, match="nonzero"):
        dirty.take()  # which does need them


def test_ids_that_nobody_takes_do_not_pile_up():
    count = 1 << 20
    dirty, zero = DirtyRows([8], Device(torch.device("cpu"))), torch.zeros(1, dtype=torch.int64)
    for row in range(7):
        dirty.mark_features(torch.full((count,), row), torch.tensor([0, count]), zero)
    assert len(dirty._deferred) == 4
    assert dirty.take().tolist() == list(range(7))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_rows_are_read_and_written_by_global_id(device, dtype):
    rows = (torch.arange(200_000 * 3).view(-1, 3) % 5).to(device, dtype)
    part, _ = part_of(TensorPart, rows, first=10)
    batch = part.read(np.arange(9, 200_011))
    assert batch.deleted.tolist() == [9, 200_010]
    copy, _ = part_of(TensorPart, other := torch.zeros_like(rows), first=10)
    copy.write(batch)
    assert torch.equal(other, rows)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.uint8])
def test_a_scan_finds_any_flipped_bit(device, dtype):
    rows = torch.zeros(3 * 8 * dtype.itemsize + 1, 3, dtype=dtype, device=device)
    part, clock = part_of(ScannedPart, rows)
    with clock.changing():
        for bit in range(len(rows) - 1):
            rows.view(torch.uint8)[bit, bit // 8] ^= 1 << bit % 8
    assert part.take_dirty().tolist() == list(range(len(rows) - 1))
    assert not len(part.take_dirty())


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_a_gpu_marks_without_a_sync_and_reads_after_pending_updates():
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = torch.zeros(100, 8, device="cuda")
        part, clock = part_of(TensorPart, rows)
        indices, bounds, starts = (torch.tensor(v, device="cuda") for v in ([7, 3], [0, 2], [0]))
        with no_host_sync(), clock.changing():
            torch.cuda._sleep(100_000_000)
            rows.index_fill_(0, indices, 1)
            part._dirty.mark_features(indices, bounds, starts)
    batch = part.read(part.take_dirty())
    assert batch.ids.tolist() == [3, 7]
    assert (batch.rows == 1).all()
