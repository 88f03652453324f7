"""`RowHashes`: finds the rows that have changed, whatever changed them.

A row's hash is a sum over its words, each mixed with a random number, modulo 2^64. Any change to
32 aligned bits shows. Changes to more cancel out about once in 2^32 at worst, and usually far less.
"""

import functools
import math
import mmap
from collections.abc import Callable

import numpy as np
import torch

from ps_core.arrays import Array, Ids, as_array
from trainer_hooks.capture import host_loops
from trainer_hooks.capture.host_loops import UNKNOWN

Rows = slice | torch.Tensor

_CPU = torch.device("cpu")
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_MAPPED_ROWS = 1 << 14
"""More hashes than this get pages of their own, since malloc would keep them after a close."""


class RowHashes:
    """A hash of each row as it was last seen. Its owner's lock guards it.

    A row's hash may be `UNKNOWN` only while the writer is sure to read that row again.
    """

    def __init__(self, count: int, device: torch.device, *, managed: bool = False) -> None:
        """`managed` puts them in the host's memory, for a GPU's table that is too large for it."""
        if managed:
            like = torch.empty(1, dtype=torch.int64, device=device)
            self._hashes = torch.ops.fbgemm.new_unified_tensor(like, [count], is_host_mapped=False)
        elif device == _CPU and count >= _MAPPED_ROWS:
            pages = mmap.mmap(-1, 8 * count, flags=mmap.MAP_PRIVATE)
            self._hashes = torch.frombuffer(pages, dtype=torch.int64)
        else:
            self._hashes = torch.empty(count, dtype=torch.int64, device=device)
        self.forget()

    @property
    def nbytes(self) -> int:
        return int(self._hashes.nbytes)

    @property
    def _on_host(self) -> bool:
        return bool(self._hashes.is_cpu)

    def of(self, values: list[torch.Tensor]) -> torch.Tensor:
        """One hash for each row of these tensors together. This needs no lock."""
        if self._on_host and all(tensor.is_cpu for tensor in values):
            hashes = torch.from_numpy(_hash_on_host([as_array(tensor) for tensor in values]))
        else:
            hashes = _hash(values)
        return hashes.to(self._hashes.device)

    def update(
        self, rows: Rows, found: torch.Tensor, mark: Callable[[Rows, torch.Tensor], None]
    ) -> None:
        """Note these rows' hashes, and have `mark` flag the rows that were seen with others."""
        if not self._on_host:
            before = self._hashes[rows]
            mark(rows, (found != before) & (before != UNKNOWN))  # first, as it may lack memory
            self._hashes[rows] = found
            return
        known, hashes = self._hashes.numpy(), found.numpy()
        if isinstance(rows, slice):
            differing = np.flatnonzero(known[rows] != hashes)
            at, hashes = differing + rows.start, hashes[differing]
        else:
            at = rows.numpy()
        if (changed := host_loops.swap_hashes(known, at, hashes)).any():
            mark(torch.from_numpy(at), torch.from_numpy(changed))

    def forget(self, rows: torch.Tensor | None = None) -> None:
        """These rows, or all, will be sent anyway, so their next values need no mark."""
        if rows is None:
            self._hashes.fill_(UNKNOWN)
        else:
            self._hashes.index_fill_(0, rows, UNKNOWN)


def _hash(values: list[torch.Tensor]) -> torch.Tensor:
    """On the rows' own device, with the fewest torch operations: words times odd numbers."""
    hashes = torch.zeros(len(values[0]), dtype=torch.int64, device=values[0].device)
    for position, tensor in enumerate(values):
        data = tensor.reshape(-1).contiguous().view(torch.uint8)
        size = math.gcd(len(data) // len(tensor), 4)
        if data.storage_offset() % size:
            data = data.clone()
        words = data.view(_WORDS[size]).view(len(tensor), -1)
        salts = _salts(words.shape[1], position, words.device)
        hashes += words.long().mul_(salts).sum(1).to(hashes.device)
    return hashes


def _hash_on_host(values: list[Array]) -> Ids:
    """In one pass over the memory. These differ from the hashes of `_hash`."""
    hashes = np.zeros(len(values[0]), np.uint64)
    for position, array in enumerate(values):
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(len(array), -1)
        words = np.require(data.view(f"u{math.gcd(data.shape[1], 8)}"), requirements="A")
        salts = _salts(words.shape[1], position, _CPU).numpy().view(np.uint64)
        host_loops.add_hashes(hashes, words, salts)
    return hashes.view(np.int64)


@functools.lru_cache(maxsize=1024)
def _salts(width: int, seed: int, device: torch.device) -> torch.Tensor:
    words = np.random.default_rng(seed).integers(0, 1 << 64, width, np.uint64) | np.uint64(1)
    return torch.from_numpy(words.view(np.int64)).to(device)
