"""Hooks that a copy of the model does not inherit, and that come off when the stream closes.

People deep-copy and pickle models in mid-training, to quantize or average them. An ordinary hook
would drag the stream and its locks along, or tie the copy to the original's tables.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class Hook:
    """For `register_forward_hook` and its kin. A copy does nothing."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        if self._function is not None:
            self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class _Wrapper:
    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._method = getattr(owner, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._around(self._method, *arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        # The copy's attributes are not yet set when this runs, so it finds the class's own method.
        return getattr, (self._owner, self._name)


def wrap(owner: object, name: str, around: Callable[..., Any], cleanup: ExitStack) -> None:
    """Turn calls of one object's method into `around(method, ...)`, where torch has no hook."""
    attributes = vars(owner)
    if name in attributes:
        cleanup.callback(attributes.__setitem__, name, attributes[name])
    else:
        cleanup.callback(attributes.pop, name, None)
    attributes[name] = _Wrapper(owner, name, around)
