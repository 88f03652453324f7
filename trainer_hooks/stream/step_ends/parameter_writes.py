"""`ParameterWrites`: notices that a loop writes the model's parameters by hand, as to clip them.

torch counts writes in place, but not those through `.data`. A checksum shows these too, but reading
the whole model costs too much for every step. So each step reads only the parameters that are known
to be written that way. The others are read at a save, and in a run's steps 0, 1, 2, 4, 8 and so on.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from trainer_hooks.stream.state_codec import digest


@dataclass(frozen=True)
class Reading:
    counts: list[int]
    """torch's count of the writes to each parameter."""
    checksums: dict[str, int]


class ParameterWrites:
    def __init__(self, model: nn.Module) -> None:
        self._parameters = {
            f"the parameter {name!r}": each
            for name, each in model.named_parameters()
            if type(each) is nn.Parameter
            and each.layout == torch.strided
            and not each.is_inference()
        }
        self._always_read: set[str] = set()

    @property
    def names(self) -> Collection[str]:
        return self._parameters.keys()

    def read_all(self) -> Reading:
        return self._read(self._parameters)

    def read(self, names: Collection[str]) -> Reading:
        """With checksums of those of these names that are parameters."""
        return self._read(self._parameters.keys() & set(names))

    def read_in(self, step_of_run: int) -> Reading:
        is_power_of_two = step_of_run.bit_count() <= 1
        return self.read_all() if is_power_of_two else self._read(self._always_read)

    def since(self, before: Reading) -> set[str]:
        """The names of the parameters that have been written since that reading."""
        counted = self.counted_since(before)
        unseen = self.changed_since(before) - counted
        self._always_read |= unseen
        return counted | unseen

    def values_changed_since(self, before: Reading) -> set[str]:
        """Like `since`, without those whose checksums show that they have their values back.

        From now on, each reading has checksums of all that were written.
        """
        counted, differing = self.counted_since(before), self.changed_since(before)
        self._always_read |= counted | differing
        return differing | (counted - before.checksums.keys())

    def counted_since(self, before: Reading) -> set[str]:
        """Those that torch has seen written, whether or not their values differ."""
        pairs = zip(self._parameters.items(), before.counts, strict=True)
        return {name for (name, each), count in pairs if each._version != count}

    def changed_since(self, before: Reading) -> set[str]:
        """Those whose checksums differ from the ones in that reading."""
        now = self._checksums(before.checksums)
        return {name for name in now if now[name] != before.checksums[name]}

    def digests(self, names: Collection[str]) -> dict[str, int]:
        """Unlike checksums, these are alike on every device."""
        found = sorted(self._parameters.keys() & set(names))
        return {name: digest(name, self._parameters[name].detach()) for name in found}

    def copies(self, names: Collection[str], most_bytes: int) -> dict[str, torch.Tensor]:
        """These parameters' values in host memory, or nothing if they are larger than that."""
        chosen = {n: p for n, p in self._parameters.items() if n in names and _has_data(p)}
        if sum(each.nbytes for each in chosen.values()) > most_bytes:
            return {}
        return {name: each.detach().to("cpu", copy=True) for name, each in chosen.items()}

    def put_back(self, copies: Mapping[str, torch.Tensor]) -> None:
        for name, values in copies.items():
            if self._parameters[name].shape == values.shape:
                self._parameters[name].detach().copy_(values)

    def _read(self, summed: Iterable[str]) -> Reading:
        return Reading(
            [each._version for each in self._parameters.values()], self._checksums(summed)
        )

    def _checksums(self, names: Iterable[str]) -> dict[str, int]:
        chosen = ((name, self._parameters[name]) for name in names)
        return {name: _checksum(each.detach()) for name, each in chosen if _has_data(each)}


def _checksum(values: torch.Tensor) -> int:
    """A hash on the host, and on a device the sum of the values' bits, which copies nothing."""
    if values.is_cpu:
        return digest("", values)
    words = {1: torch.int8, 2: torch.int16}.get(values.itemsize, torch.int32)
    return int(values.flatten().view(words).sum(dtype=words))


def _has_data(parameter: nn.Parameter) -> bool:
    """FSDP frees the storage of a parameter that it has gathered."""
    return not parameter.is_meta and parameter.untyped_storage().nbytes() > 0
