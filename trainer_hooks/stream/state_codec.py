"""Turns a `state_dict` into bytes and back without pickle, so that loading one runs no code.

The bytes are a length, that much JSON, and then the contents of all arrays. In the JSON, None,
booleans, integers, floats and text stand for themselves, and all else is `[kind, ...]`.
"""

import json
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ps_core.errors import CorruptionError, InvalidInputError

_SCALARS = (type(None), bool, int, float, str)
_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_ARRAY_KINDS = "biufcSUMm"
_DEPTH = 64


def encode(state: Mapping[str, object]) -> bytes:
    """An error names what it refuses by its path, which begins with a key of `state`."""
    contents = bytearray()

    def stored(data: bytes) -> list[int]:
        contents.extend(data)
        return [len(contents) - len(data), len(contents)]

    def node(value: Any, path: str, depth: int) -> Any:
        if depth > _DEPTH:
            raise InvalidInputError(f"{path[:80]}... contains itself, or is over {_DEPTH} deep")
        if type(value) in _SCALARS:
            return value
        if type(value) is complex:
            return ["complex", value.real, value.imag]
        if type(value) in (bytes, bytearray):
            return [type(value).__name__, stored(value)]
        if type(value) in (torch.Tensor, torch.nn.Parameter) and _is_plain(value):
            flat = value.detach().cpu().resolve_conj().reshape(-1).contiguous().clone()
            data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
            return ["tensor", str(value.dtype), list(value.shape), value.is_cuda, stored(data)]
        is_array = type(value) is np.ndarray or isinstance(value, np.generic)
        if is_array and value.dtype.kind in _ARRAY_KINDS:
            kind = "array" if isinstance(value, np.ndarray) else "number"
            return [kind, value.dtype.str, list(value.shape), stored(value.tobytes())]
        if isinstance(value, Mapping):
            kind = next((n for n, type_ in _MAPPINGS.items() if isinstance(value, type_)), "dict")
            return [
                kind,
                [node(key, f"a key of {path}", depth + 1) for key in value],
                [node(item, f"{path}[{key!r}]", depth + 1) for key, item in value.items()],
            ]
        if isinstance(value, deque | list | tuple | set | frozenset):
            items = [node(item, f"{path}[{at}]", depth + 1) for at, item in enumerate(value)]
            if isinstance(value, deque):
                return ["deque", items, value.maxlen]
            return [next(n for n, type_ in _COLLECTIONS.items() if isinstance(value, type_)), items]
        raise InvalidInputError(
            f"{path} is a {type(value).__name__}, which cannot be stored without pickle; have "
            "state_dict() give only containers, dense tensors, arrays, numbers, text and bytes"
        )

    tree = json.dumps({name: node(value, name, 0) for name, value in state.items()}).encode()
    return len(tree).to_bytes(8, "little") + tree + contents


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)


def decode(data: bytes) -> dict[str, Any]:
    length = int.from_bytes(data[:8], "little")
    contents = memoryview(data)[8 + length :]

    def value(node: Any) -> Any:
        match node:
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["bytes" | "bytearray" as kind, [start, stop]]:
                return (bytes if kind == "bytes" else bytearray)(contents[start:stop])
            case ["tensor", dtype, shape, on_gpu, [start, stop]]:
                tensor = torch.empty(
                    shape, dtype=vars(torch)[dtype.removeprefix("torch.")], device="cpu"
                )
                if tensor.numel():
                    tensor.view(-1).view(torch.uint8).numpy()[:] = contents[start:stop]
                return tensor.cuda() if on_gpu and torch.cuda.is_available() else tensor
            case ["array" | "number" as kind, dtype, shape, [start, stop]]:
                array = np.frombuffer(contents[start:stop], dtype).reshape(shape).copy()
                return array if kind == "array" else array[()]
            case ["deque", items, limit]:
                return deque(map(value, items), limit)
            case [kind, keys, items]:
                return _MAPPINGS[kind](dict(zip(map(value, keys), map(value, items), strict=True)))
            case [kind, items]:
                return _COLLECTIONS[kind](map(value, items))
        return node

    try:
        return {name: value(node) for name, node in json.loads(data[8 : 8 + length]).items()}
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise CorruptionError(f"the stored trainer state cannot be read: {error!r}") from None
