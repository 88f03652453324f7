"""A source as a folder that `torch.distributed.checkpoint.load` takes under any plan."""

import math
import pickle
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

from ps_core import limits
from ps_core.arrays import Array
from ps_tools.formats import manifest
from ps_tools.formats.tensors.blocks import boxes
from ps_tools.formats.tensors.layout import Tensor
from ps_tools.formats.tensors.plan import Plan

_DATA = "__0_0.distcp"
_CHUNK_BYTES = 16 * limits.MIB
"""A rank loads whole chunks, so small ones bound its memory as well as ours."""


def write_dcp(plan: Plan, folder: Path, prefix: str) -> None:
    """`prefix` goes before every key, as "model." does for `dcp.load({"model": state_dict})`."""
    places: dict[dcp.MetadataIndex, _StorageInfo] = {}
    with (folder / _DATA).open("wb") as file:
        sinks = {
            key: _ChunkWriter(file, prefix + key, tensor, places)
            for key, tensor in plan.tensors.items()
        }
        plan.write_to(sinks)
    nesting: dict[str, Any] = {prefix + key: (*prefix.split(".")[:-1], key) for key in sinks}
    about = dcp.Metadata(
        {prefix + key: sink.described for key, sink in sinks.items()},
        planner_data=nesting | {manifest.KEY: plan.about.encode()},
        storage_data=places,
        version=CURRENT_DCP_VERSION,
    )
    (folder / ".metadata").write_bytes(pickle.dumps(about))


class _ChunkWriter:
    """Takes the elements of one tensor in order, and saves them as chunks of bounded size."""

    def __init__(
        self,
        file: BinaryIO,
        key: str,
        tensor: Tensor,
        places: dict[dcp.MetadataIndex, _StorageInfo],
    ) -> None:
        self._file, self._key, self._tensor, self._places = file, key, tensor, places
        self._dtype: torch.dtype = getattr(torch, tensor.dtype.name)
        self._held: list[Array] = []
        self._saved = self._taken = 0
        properties = dcp.TensorProperties(self._dtype)
        self.described = dcp.TensorStorageMetadata(properties, torch.Size(tensor.shape), [])
        if not math.prod(tensor.shape):
            self._save((0,) * len(tensor.shape), torch.empty(tensor.shape, dtype=self._dtype))

    def write(self, values: Array) -> None:
        size = math.prod(self._tensor.shape)
        self._held.append(values.reshape(-1)[: size - self._taken])
        self._taken += len(self._held[-1])
        if self._taken < size and (self._taken - self._saved) * values.itemsize < _CHUNK_BYTES:
            return
        flat, self._held = np.concatenate(self._held), []
        for corner, shape in boxes(self._tensor.shape, self._saved, self._taken):
            values, flat = np.split(flat, [math.prod(shape)])
            self._save(
                corner, torch.from_numpy(values.view(np.uint8)).view(self._dtype).view(shape)
            )
        self._saved = self._taken

    def _save(self, corner: tuple[int, ...], chunk: torch.Tensor) -> None:
        start, chunks = self._file.tell(), self.described.chunks
        torch.save(chunk, self._file)
        place = _StorageInfo(_DATA, start, self._file.tell() - start)
        self._places[dcp.MetadataIndex(self._key, corner, len(chunks))] = place
        chunks.append(dcp.ChunkStorageMetadata(torch.Size(corner), chunk.size()))
