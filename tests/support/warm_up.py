"""Importing this has Numba load its machinery, which would cost each forked trainer a second."""

import torch

from trainer_hooks.base.clock import StepClock
from trainer_hooks.capture.dirty_rows import DirtyRows

DirtyRows.on(torch.device("cpu"), [1], StepClock())
