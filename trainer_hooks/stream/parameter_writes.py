"""`ParameterWrites`: notices that a loop writes the model's parameters by hand, as to clip them.

torch counts writes in place, but not those through `.data`. A parameter's sum shows these, and is
too dear for every step. So after a run's first step, only the parameters whose sums have changed
there are summed.
"""

from torch import nn


class ParameterWrites:
    def __init__(self, model: nn.Module) -> None:
        self._parameters = [each for each in model.parameters() if type(each) is nn.Parameter]
        self._summed = [p for p in self._parameters if not (p.is_meta or p.is_sparse)]
        self._is_narrowed = False
        self.reset()

    def reset(self) -> None:
        self._count, self._sums = self._count_writes(), self._sum()

    def any(self) -> bool:
        """True if a parameter has been written since the last `reset`."""
        return self._count_writes() != self._count or self._sum() != self._sums

    def narrow(self) -> None:
        """At the first call, stop summing the parameters that are as they were at `reset`."""
        if not self._is_narrowed:
            found = zip(self._summed, self._sums, self._sum(), strict=True)
            self._summed = [each for each, before, now in found if before != now]
            self._is_narrowed = True
            self.reset()

    def _count_writes(self) -> int:
        return sum(parameter._version for parameter in self._parameters)

    def _sum(self) -> list[str]:
        """As text, so that NaN equals itself. FSDP frees the storage of what it has gathered."""
        return [
            repr(each.detach().sum().item()) if each.untyped_storage().nbytes() else ""
            for each in self._summed
        ]
