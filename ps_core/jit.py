"""Compiling loops with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function, *, nogil: bool = False) -> _Function:
    """Compile a loop with Numba, keeping the result on disk if there is anywhere to write it."""
    try:
        return cast(_Function, numba.njit(cache=True, nogil=nogil)(function))
    except RuntimeError:
        return cast(_Function, numba.njit(nogil=nogil)(function))
