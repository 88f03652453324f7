"""The trainer's side: streams a model's tables to ps-server, and restores them from it.

    stream = trainer_hooks.attach(model)  # or resume(model, ...)

Its folders:

    loops/       a place in the data, and what the callbacks in `lightning` and `transformers` share
    checkpoint/  restore and resume, and checkpoints of SSD-backed tables
    model/       finds the tables of a whole model and the job's state around it, for attach
    stream/      `Stream`: when a rank's changed rows are sent, and when snapshots are taken
    capture/     which rows a step changed, with one file for each kind of table
    ssd/         tables that live in RocksDB on the trainer's disk
    torchrec/    all that knows TorchRec from the inside
    base/        what those stand on: parts of tables, the step clock, options, ranks and devices
    reports/     where a trainer's memory goes
    demo/        `ps-demo`, whose clicks come from `criteo`

The names in `__init__.pyi` load on first use, so this package imports neither torch nor TorchRec.
"""

from importlib import import_module
from typing import Any

import lazy_loader

import ps_core  # noqa: F401 - it sets up gRPC for forking, which must come before gRPC's import

_CALLBACKS = ("lightning", "transformers")
"""Modules that need their framework, so that `import *` must leave them out."""

_CURES = {
    "lightning": "pip install lightning",
    "transformers": "pip install transformers accelerate",
    "torch": "pip install 'raw-embedding-streaming[cpu]', or [cuda]",
    "fbgemm_gpu": "pip install 'raw-embedding-streaming[cpu]', or [cuda]",
    "torchrec": "install it as docs/torchrec.md shows",
}

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    try:
        return import_module(f"{__name__}.{name}") if name in _CALLBACKS else _load(name)
    except ModuleNotFoundError as error:
        if error.name not in _CURES:
            raise
        raise ModuleNotFoundError(
            f"{__name__}.{name} needs {error.name}, which is not installed; {_CURES[error.name]}",
            name=error.name,
        ) from None
