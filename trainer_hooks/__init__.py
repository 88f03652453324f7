"""The trainer's side: streams a model's tables to ps-server, and restores them from it.

    stream = trainer_hooks.attach(model)  # or resume(model, ...)

Its folders:

    checkpoint/  restore and resume, and checkpoints of SSD-backed tables
    model/       finds the tables of a whole model, for attach and install
    stream/      `Stream`: when a rank's changed rows are sent, and when snapshots are taken
    capture/     which rows a step changed, with one file for each kind of table
    ssd/         tables that live in RocksDB on the trainer's disk
    torchrec/    all that knows TorchRec from the inside
    base/        what those stand on: parts of tables, the step clock, options, ranks and devices
    reports/     where a trainer's memory goes
    demo/        `ps-demo`, whose clicks come from `criteo`

Names load on first use, so importing this package imports neither torch nor TorchRec.
"""

import importlib
from typing import TYPE_CHECKING, Any

import ps_core  # noqa: F401 - it sets up gRPC for forking, which must come before gRPC's import

if TYPE_CHECKING:
    from trainer_hooks.base.kernels import Kernel as Kernel
    from trainer_hooks.base.kernels import KernelSpec as KernelSpec
    from trainer_hooks.base.kernels import register_kernel as register_kernel
    from trainer_hooks.base.part import Binding as Binding
    from trainer_hooks.base.part import Part as Part
    from trainer_hooks.checkpoint.plan import Restored as Restored
    from trainer_hooks.checkpoint.restore import restore as restore
    from trainer_hooks.checkpoint.resume import resume as resume
    from trainer_hooks.checkpoint.ssd_tables import load_tables as load_tables
    from trainer_hooks.checkpoint.ssd_tables import save_tables as save_tables
    from trainer_hooks.model.attachment import attach as attach
    from trainer_hooks.model.installation import install as install
    from trainer_hooks.model.ssd_modules import ssd_modules as ssd_modules
    from trainer_hooks.reports.allocations import attribute_allocations as attribute_allocations
    from trainer_hooks.reports.memory import memory_report as memory_report
    from trainer_hooks.ssd.bags import SSDEmbeddingBags as SSDEmbeddingBags
    from trainer_hooks.ssd.kvdb import EmbeddingKVDB as EmbeddingKVDB
    from trainer_hooks.ssd.table import SSDTable as SSDTable
    from trainer_hooks.stream.stream import Stream as Stream
    from trainer_hooks.stream.streamer import RawEmbeddingStreamer as RawEmbeddingStreamer
    from trainer_hooks.torchrec.custom_sharders import kernel_plan as kernel_plan
    from trainer_hooks.torchrec.custom_sharders import kernel_sharders as kernel_sharders

_EXPORTS = {
    "attach": "model.attachment",
    "install": "model.installation",
    "restore": "checkpoint.restore",
    "resume": "checkpoint.resume",
    "Restored": "checkpoint.plan",
    "Stream": "stream.stream",
    "Binding": "base.part",
    "Part": "base.part",
    "RawEmbeddingStreamer": "stream.streamer",
    "EmbeddingKVDB": "ssd.kvdb",
    "SSDEmbeddingBags": "ssd.bags",
    "SSDTable": "ssd.table",
    "ssd_modules": "model.ssd_modules",
    "save_tables": "checkpoint.ssd_tables",
    "load_tables": "checkpoint.ssd_tables",
    "Kernel": "base.kernels",
    "KernelSpec": "base.kernels",
    "register_kernel": "base.kernels",
    "kernel_sharders": "torchrec.custom_sharders",
    "kernel_plan": "torchrec.custom_sharders",
    "memory_report": "reports.memory",
    "attribute_allocations": "reports.allocations",
}

_CURES = {
    "torch": "pip install 'raw-embedding-streaming[cpu]', or [cuda]",
    "fbgemm_gpu": "pip install 'raw-embedding-streaming[cpu]', or [cuda]",
    "torchrec": "install it as docs/torchrec.md shows",
}

__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = importlib.import_module(f"{__name__}.{_EXPORTS[name]}")
    except ModuleNotFoundError as error:
        if error.name not in _CURES:
            raise
        raise ModuleNotFoundError(
            f"{__name__}.{name} needs {error.name}, which is not installed; {_CURES[error.name]}",
            name=error.name,
        ) from None
    globals()[name] = value = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
