"""Checks of parts that hold on any device. They need torch alone."""

from contextlib import ExitStack

import numpy as np
import torch

from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.options import StreamOptions
from trainer_hooks.base.part import Binding
from trainer_hooks.capture.tensor_part import ScannedPart, TensorPart, Tensors


def part_of(kind, rows, first=0, clock=None):
    binding = Binding(clock or StepClock(), StreamOptions(), ExitStack())
    schema = binding.schema("t", rows.shape[1], rows.dtype, first + len(rows), kind="pool")
    return kind(schema, binding, lambda _: Tensors(rows), first=first), binding.clock


def check_reads_and_writes(device, dtype):
    rows = (torch.arange(200_000 * 3).view(-1, 3) % 5).to(device, dtype)
    part, _ = part_of(TensorPart, rows, first=10)
    batch = part.read(np.arange(9, 200_011))
    assert batch.deleted.tolist() == [9, 200_010]
    copy, _ = part_of(TensorPart, other := torch.zeros_like(rows), first=10)
    copy.write(batch)
    assert torch.equal(other, rows)


def check_scan(device, dtype):
    rows = torch.zeros(3 * 8 * dtype.itemsize + 1, 3, dtype=dtype, device=device)
    part, clock = part_of(ScannedPart, rows)
    with clock.changing():
        for bit in range(len(rows) - 1):
            rows.view(torch.uint8)[bit, bit // 8] ^= 1 << bit % 8
    assert part.take_dirty().tolist() == list(range(len(rows) - 1))
    assert not len(part.take_dirty())
