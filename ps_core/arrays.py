"""Element types, and the way from a caller's NumPy or torch array to ours."""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ps_core.errors import InvalidInputError

Array = NDArray[Any]
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]
DType = np.dtype[Any]

MIN_ID = -(2**63)
MAX_ID = 2**63 - 1
MAX_UNSIGNED_ID = 2**64 - 1
NO_IDS: Ids = np.empty(0, np.int64)

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
EMBEDDING_DTYPES = (np.dtype("float32"), np.dtype("float16"), BFLOAT16)
FLOAT_DTYPES = (*EMBEDDING_DTYPES, np.dtype("float64"))
_OTHERS = ("int8", "int16", "int32", "int64", "uint8", "bool")
DTYPES: tuple[DType, ...] = (*FLOAT_DTYPES, *(np.dtype(name) for name in _OTHERS))


@functools.cache
def reuse_large_blocks() -> None:
    """Have glibc keep freed blocks of a message's size, and not fault their pages in each time.

    It sets its thresholds by the largest block that the process has freed, up to 32 MiB.
    """
    np.empty(31 << 20, np.uint8)


def as_dtype(dtype: Any) -> DType:
    """Take a name, a NumPy type or a torch type."""
    if isinstance(dtype, np.dtype) and dtype in DTYPES:
        return dtype
    try:
        found = np.dtype(str(dtype)[6:] if str(dtype).startswith("torch.") else dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or found not in DTYPES:
        raise InvalidInputError(
            f"unsupported dtype {dtype!r}; use one of {', '.join(map(str, DTYPES))}"
        )
    return found


def as_array(value: Any) -> Array:
    """View a NumPy array or a CPU tensor, without a copy and without importing torch."""
    if not hasattr(value, "detach"):
        try:
            return np.asarray(value)
        except ValueError as error:
            raise InvalidInputError(f"not a rectangular array: {error}") from None
    if value.device.type != "cpu":
        raise InvalidInputError(f"the tensor is on {value.device}; call .cpu() on it first")
    tensor = value.detach()
    if str(tensor.dtype) == "torch.bfloat16":  # NumPy has no such type, so go by the bits
        bits: Array = tensor.view(tensor.new_empty(0).short().dtype).numpy()
        return bits.view(BFLOAT16)
    return np.asarray(tensor.numpy())


def as_ids(value: Any, what: str = "ids") -> Ids:
    """Take a vector of 64-bit integers. An unsigned one means its bits, so 2^64-1 is -1."""
    ids = as_array(value)
    if ids.ndim != 1:
        raise InvalidInputError(f"{what} must be one-dimensional, not of shape {ids.shape}")
    if ids.dtype.kind in "iu" or not ids.size:
        return np.ascontiguousarray(ids, np.int64)
    cause = f"these are {ids.dtype}"
    # No NumPy integer holds both -1 and 2^63, so it has made such a list floats, and lost digits.
    if ids.dtype.kind == "O" or (ids.dtype.kind == "f" and isinstance(value, Sequence)):
        with contextlib.suppress(TypeError):
            exact = np.array(list(map(operator.index, value)), object)
            strays = exact[(exact < MIN_ID) | (exact > MAX_UNSIGNED_ID)]
            if not len(strays):
                return np.asarray(exact & MAX_UNSIGNED_ID, np.uint64).view(np.int64)
            cause = f"one has {strays[0].bit_length()} bits"
    raise InvalidInputError(
        f"{what} must be integers from -2^63 to 2^64-1, but {cause}; make them int64 or uint64"
    )


def as_steps(value: Any) -> Ids:
    """Unlike an id, a step is a count, which 2^63 or more does not fit."""
    steps = as_array(value)
    if steps.ndim != 1 or (
        steps.size and (steps.dtype.kind not in "iu" or steps.min() < 0 or steps.max() > MAX_ID)
    ):
        raise InvalidInputError("steps must be a vector of integers from 0 to 2^63-1")
    return np.ascontiguousarray(steps, np.int64)


def id_bounds(first: int | None, last: int | None) -> tuple[int, int]:
    """The ends of an inclusive range as int64, in whose order ids are kept. None is no bound."""
    given = [MIN_ID if first is None else first, MAX_ID if last is None else last]
    low, high = as_ids(given, "first and last").tolist()
    if low > high and given[0] <= given[1]:
        raise InvalidInputError(
            f"ids {given[0]} to {given[1]} are not one range, since ids are ordered as signed "
            f"numbers; ask for those up to {MAX_ID} and for those from {MAX_ID + 1} apart"
        )
    return low, high


def distinct(ids: Ids) -> Ids:
    """The ids in ascending order, once each. Several times faster than `np.unique`'s hashing."""
    ids = np.sort(ids)
    return ids[np.concatenate(([True], ids[1:] != ids[:-1]))] if len(ids) else ids


def is_among(ids: Ids, ascending: Ids) -> Mask:
    """`np.isin`, at a cost that hardly depends on the size of the sorted array."""
    if not len(ascending):
        return np.zeros(len(ids), bool)
    return np.asarray(ascending.take(np.searchsorted(ascending, ids), mode="clip") == ids)


def last_of_each(ids: Ids) -> Ids:
    """The position of each id's last occurrence, in ascending order of id."""
    if not len(ids):
        return NO_IDS
    order = np.argsort(ids)
    ordered = ids[order]
    starts = np.flatnonzero(np.concatenate(([True], ordered[1:] != ordered[:-1])))
    return order if len(starts) == len(ids) else np.maximum.reduceat(order, starts)


def finite_rows(rows: Array) -> Mask | None:
    """Which rows hold neither NaN nor infinity, or None if that is all of them."""
    finite = np.isfinite(rows)
    return None if finite.all() else np.asarray(finite.all(axis=1))


def mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer: a bijection in which each input bit flips half the output bits."""
    words = words ^ (words >> np.uint64(30))
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words
