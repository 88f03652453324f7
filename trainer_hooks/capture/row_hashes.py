"""`RowHashes`: finds the rows that have changed, whatever changed them."""

import functools

import numpy as np
import torch

from ps_core.arrays import Array, Ids, as_array
from trainer_hooks.capture import host_loops
from trainer_hooks.capture.host_loops import UNKNOWN

_CPU = torch.device("cpu")


class RowHashes:
    """A hash of each row as it was last seen. Its owner's lock guards it."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._hashes = torch.full((count,), UNKNOWN, dtype=torch.int64, device=device)

    @property
    def nbytes(self) -> int:
        return self._hashes.nbytes

    def observe(self, rows: slice | torch.Tensor, values: list[torch.Tensor]) -> torch.Tensor:
        """Which of these rows were seen with other values before."""
        if self._hashes.is_cpu and all(tensor.is_cpu for tensor in values):
            known = self._hashes.numpy()
            at = np.arange(*rows.indices(len(known))) if isinstance(rows, slice) else rows.numpy()
            found = _hash_on_host([as_array(tensor) for tensor in values])
            return torch.from_numpy(host_loops.swap_hashes(known, at, found))
        hashes, before = _hash(values).to(self._hashes.device), self._hashes[rows]
        changed = (hashes != before) & (before != UNKNOWN)
        self._hashes[rows] = hashes
        return changed

    def forget(self, rows: torch.Tensor) -> None:
        """These will be sent anyway, so their next values are no news."""
        self._hashes.index_fill_(0, rows, UNKNOWN)


def _hash(values: list[torch.Tensor]) -> torch.Tensor:
    """Each row's words, times odd random numbers, summed modulo 2^64, on the rows' own device.

    Any change to one word shows. Changes to several cancel out at most once in 2^32.
    """
    hashes = torch.zeros(len(values[0]), dtype=torch.int64, device=values[0].device)
    for position, tensor in enumerate(values):
        words = tensor.reshape(-1).contiguous().view(torch.uint8).view(len(tensor), -1)
        if tensor.element_size() > 1:
            words = words.view(torch.int16 if tensor.element_size() == 2 else torch.int32)
        salts = _salts(words.shape[1], position, words.device)
        hashes += words.long().mul_(salts).sum(1).to(hashes.device)
    return hashes


def _hash_on_host(values: list[Array]) -> Ids:
    """The same, in one pass."""
    hashes = np.zeros(len(values[0]), np.int64)
    for position, array in enumerate(values):
        kind = {1: np.uint8, 2: np.int16}.get(array.itemsize, np.int32)
        words = np.ascontiguousarray(array).reshape(len(array), -1).view(kind)
        host_loops.add_hashes(hashes, words, _salts(words.shape[1], position, _CPU).numpy())
    return hashes


@functools.lru_cache(maxsize=1024)
def _salts(width: int, seed: int, device: torch.device) -> torch.Tensor:
    words = np.random.default_rng(seed).integers(0, 1 << 64, width, np.uint64) | np.uint64(1)
    return torch.from_numpy(words.view(np.int64)).to(device)
