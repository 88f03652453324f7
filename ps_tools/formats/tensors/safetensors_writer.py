"""An export as a safetensors file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from ps_core.arrays import Array
from ps_tools.formats import manifest
from ps_tools.formats.tensors.layout import CODES, LENGTH, METADATA
from ps_tools.formats.tensors.plan import Plan


def write_safetensors(plan: Plan, path: Path) -> None:
    # Widest types first, which aligns every tensor though the format allows no gaps.
    spans, offset = {}, 0
    for key in sorted(plan.tensors, key=lambda key: -plan.tensors[key].dtype.itemsize):
        spans[key] = (offset, offset := offset + plan.tensors[key].nbytes)
    # The header is written last, when the checksums are known. Its length does not depend on them.
    start = len(_header(plan, spans, dict.fromkeys(spans, "0" * 16)))
    with path.open("wb") as file:
        sinks = {
            key: _Span(file, start + first, start + end) for key, (first, end) in spans.items()
        }
        plan.write_to(sinks)
        file.seek(0)
        file.write(_header(plan, spans, {key: s.hash.hexdigest() for key, s in sinks.items()}))


class _Span:
    """Writes one tensor's stretch of the file, and hashes what passes."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._at, self._end = file, start, end
        self.hash = xxhash.xxh3_64()

    def write(self, values: Array) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)[: self._end - self._at].data
        self._file.seek(self._at)
        self._file.write(data)
        self._at += len(data)
        self.hash.update(data)


def _header(plan: Plan, spans: dict[str, tuple[int, int]], checksums: dict[str, str]) -> bytes:
    about = replace(plan.about, checksums=checksums)
    entries: dict[str, object] = {METADATA: {"format": "pt", manifest.KEY: about.encode()}}
    for key, span in spans.items():
        tensor = plan.tensors[key]
        entries[key] = {"dtype": CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return LENGTH.pack(len(text)) + text
