"""Turns a `state_dict` into bytes and back without pickle, so that loading one runs no code.

The small bytes are a length, that much JSON, and then the contents of the small arrays. In the
JSON, None, booleans, integers, floats and text stand for themselves, and all else is
`[kind, ...]`. An array's place is `[start, stop]` in those contents, or the number of a large one.
"""

import json
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ps_core.arrays import Array
from ps_core.errors import CorruptionError, InvalidInputError
from trainer_hooks.stream.state_rows import checksum

_SCALARS = (type(None), bool, int, float, str)
_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_ARRAY_KINDS = "biufcSUMm"
_DEPTH = 64
_LARGE_BYTES = 16 << 10
_SIZES = "sizes of large arrays"


def encode(state: Mapping[str, object]) -> tuple[Array, list[Array]]:
    """The small bytes, and those of each large array, which may be views of the array itself.

    An error names what it refuses by its path, which begins with a key of `state`.
    """
    contents, large = bytearray(), list[Array]()

    def stored(array: Array) -> list[int] | int:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if len(data) >= _LARGE_BYTES:
            large.append(data)
            return len(large) - 1
        contents.extend(data.data)
        return [len(contents) - len(data), len(contents)]

    def node(value: Any, path: str, depth: int) -> Any:
        if depth > _DEPTH:
            raise InvalidInputError(f"{path[:80]}... contains itself, or is over {_DEPTH} deep")
        if type(value) in _SCALARS:
            return value
        if type(value) is complex:
            return ["complex", value.real, value.imag]
        if type(value) in (bytes, bytearray):
            return [type(value).__name__, stored(np.frombuffer(value, np.uint8))]
        if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
            if value.is_sparse:
                parts = value._indices(), value._values(), tuple(value.shape), value.is_coalesced()
                return ["sparse", node(parts, path, depth + 1)]
            if value.layout == torch.strided and not value.is_quantized:
                place = stored(_bytes_of(value))
                return ["tensor", str(value.dtype), list(value.shape), value.is_cuda, place]
        is_array = type(value) is np.ndarray or isinstance(value, np.generic)
        if is_array and value.dtype.kind in _ARRAY_KINDS:
            kind = "array" if isinstance(value, np.ndarray) else "number"
            return [kind, value.dtype.str, list(value.shape), stored(value)]
        if isinstance(value, Mapping):
            kind = next((n for n, type_ in _MAPPINGS.items() if isinstance(value, type_)), "dict")
            return [
                kind,
                [node(key, f"a key of {path}", depth + 1) for key in value],
                [node(item, f"{path}[{key!r}]", depth + 1) for key, item in value.items()],
            ]
        if isinstance(value, deque | list | tuple | set | frozenset):
            # A set's order differs between processes, and equal states must give equal bytes.
            ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            items = [node(item, f"{path}[{at}]", depth + 1) for at, item in enumerate(ordered)]
            if isinstance(value, deque):
                return ["deque", items, value.maxlen]
            return [next(n for n, type_ in _COLLECTIONS.items() if isinstance(value, type_)), items]
        raise InvalidInputError(
            f"{path} is a {type(value).__name__}, which cannot be stored without pickle; have "
            "state_dict() give only containers, tensors, arrays, numbers, text and bytes"
        )

    nodes = {name: node(value, name, 0) for name, value in state.items()}
    tree = json.dumps(nodes | {_SIZES: [len(data) for data in large]}).encode()
    return np.frombuffer(len(tree).to_bytes(8, "little") + tree + contents, np.uint8), large


def _bytes_of(tensor: torch.Tensor) -> Array:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    # A tensor of one value counts as contiguous whatever its stride, which a view of bytes refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def digest(name: str, value: object) -> int:
    """A hash of all that `encode` would store of one value."""
    small, large = encode({name: value})
    return checksum([small, *large])


def copy_of(name: str, value: object) -> Any:
    """The value as it would come back from the server. It shares no memory with the original."""
    return decode(*encode({name: value}))[name]


def large_sizes(small: Array) -> list[int]:
    with _reading():
        return list(map(int, _split(small)[0][_SIZES]))


def decode(small: Array, large: Sequence[Array]) -> dict[str, Any]:
    def at(place: list[int] | int) -> Array:
        return large[place] if isinstance(place, int) else contents[slice(*place)]

    def value(node: Any) -> Any:
        match node:
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["bytes" | "bytearray" as kind, place]:
                return (bytes if kind == "bytes" else bytearray)(at(place).data)
            case ["tensor", dtype, shape, on_gpu, place]:
                kind = vars(torch)[dtype.removeprefix("torch.")]
                tensor = torch.empty(shape, dtype=kind, device="cpu")
                if tensor.numel():
                    tensor.view(-1).view(torch.uint8).numpy()[:] = at(place)
                return tensor.cuda() if on_gpu and torch.cuda.is_available() else tensor
            case ["sparse", parts]:
                indices, values, shape, coalesced = value(parts)
                return torch.sparse_coo_tensor(
                    indices,
                    values,
                    shape,
                    device=values.device,
                    is_coalesced=coalesced,
                    check_invariants=True,
                )
            case ["array" | "number" as kind, dtype, shape, place]:
                array = np.frombuffer(at(place), dtype).reshape(shape).copy()
                return array if kind == "array" else array[()]
            case ["deque", items, limit]:
                return deque(map(value, items), limit)
            case [kind, keys, items]:
                return _MAPPINGS[kind](dict(zip(map(value, keys), map(value, items), strict=True)))
            case [kind, items]:
                return _COLLECTIONS[kind](map(value, items))
        return node

    with _reading():
        nodes, contents = _split(small)
        return {name: value(node) for name, node in nodes.items() if name != _SIZES}


def _split(small: Array) -> tuple[dict[str, Any], Array]:
    stop = 8 + int.from_bytes(small[:8].tobytes(), "little")
    return json.loads(small[8:stop].tobytes()), small[stop:]


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise CorruptionError(f"the stored trainer state cannot be read: {error!r}") from None
