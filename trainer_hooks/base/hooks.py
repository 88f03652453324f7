"""Hooks that a copy of the model does not inherit, and that come off when the stream closes.

People deep-copy and pickle models in mid-training, to quantize or average them. An ordinary hook
would drag the stream and its locks along, or tie the copy to the original's tables.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ps_core.torch_versions import private


class Hook:
    """For `register_forward_hook` and the like. It does nothing in a copy or compiled code."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        if self._function is not None and not torch.compiler.is_compiling():
            self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class Wrapper:
    """Turns calls of one object's method into `around(method, ...)`, where torch has no hook."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        self._around: Callable[..., Any] | None = around
        self._method, self._was_own = private(owner, name), name in vars(owner)
        vars(owner)[name] = self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._around is None:
            return self._method(*arguments, **keywords)
        return self._around(self._method, *arguments, **keywords)

    def remove(self) -> None:
        """If other code has wrapped the method since, this stays and only passes calls on."""
        self._around, attributes = None, vars(self._owner)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._was_own:
                attributes[self._name] = self._method

    def __reduce__(self) -> tuple[Any, ...]:
        # The copy's attributes are not yet set when this runs, so it finds the class's own method.
        return getattr, (self._owner, self._name)


def wrap(owner: object, name: str, around: Callable[..., Any], cleanup: ExitStack) -> None:
    cleanup.callback(Wrapper(owner, name, around).remove)


def uncompiled(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    """`torch.compile` breaks its graph to run this, or gives the reason if it may not."""
    reason = (
        f"trainer_hooks streams {what}, which must run outside the compiled graph; compile "
        "without fullgraph=True, or compile only the dense part of the model"
    )
    disabled: Callable[..., Any] = torch.compiler.disable(function, reason=reason)
    return disabled
