"""`Structure`: notices when a model is no longer made of the modules that its stream was given."""

from collections.abc import Callable
from typing import NoReturn

from torch import nn

from ps_core.errors import InvalidInputError
from ps_core.module_names import walk
from trainer_hooks.base.modules import saved_names

_Holders = dict[str, tuple[nn.Module, frozenset[str]]]
"""By prefix, each module that has something to stream, with the names of its own tensors."""


class Structure:
    """Any thread may check it. Wrapping a module, as `torch.compile` does, changes nothing."""

    def __init__(
        self,
        model: nn.Module,
        is_opaque: Callable[[nn.Module], bool],
        is_streamed: Callable[[nn.Module], bool],
    ) -> None:
        """An opaque module, such as a TBE, is streamed whatever tensors and children it shows."""
        self._model, self._is_opaque, self._is_streamed = model, is_opaque, is_streamed
        self._holders, self._as_checked = self._survey()

    def check(self) -> None:
        if all(_contents(module) == contents for module, contents in self._as_checked):
            return
        try:
            holders, contents = self._survey()
        except RuntimeError:  # the training thread has changed a dictionary during the walk
            _refuse("", "is being changed")
        known, present = set(self._holders.values()), set(holders.values())
        for prefix, holder in holders.items():
            before = self._holders.get(prefix)
            if before is None and holder not in known:
                _refuse(prefix, "has been added")
            if before is not None and before[0] is not holder[0]:
                _refuse(prefix, "has been replaced")
            if before is not None and before != holder:
                _refuse(prefix, f"has gained or lost {min(before[1] ^ holder[1])!r}")
        for prefix, holder in self._holders.items():
            if holder not in present:
                _refuse(prefix, "has been removed or replaced")
        self._as_checked = contents

    def _survey(self) -> tuple[_Holders, list[tuple[nn.Module, object]]]:
        holders: _Holders = {}
        contents: list[tuple[nn.Module, object]] = []
        for prefix, module in walk(self._model, stop_at=self._is_opaque):
            if self._is_opaque(module):
                holders[prefix] = module, frozenset()
                continue
            contents.append((module, _contents(module)))
            if (names := saved_names(module)) and self._is_streamed(module):
                holders[prefix] = module, names
        return holders, contents


def _contents(module: nn.Module) -> object:
    return dict(module._modules), saved_names(module)


def _refuse(prefix: str, change: str) -> NoReturn:
    what = f"the module {prefix[:-1]!r}" if prefix else "the model"
    raise InvalidInputError(
        f"{what} {change} since the stream was attached, so the server's copy is no longer this "
        "model; close the stream before changing what a model consists of, and attach again after"
    )
