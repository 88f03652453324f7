"""Says what traced allocations were for, by the stack frames that made them."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

from ps_core.errors import InvalidInputError

_EMBEDDING_FUNCTIONS = (
    "_init_dmp|_shard_modules_impl|_create_shard_module|shard|apply_2d_emb_sharding"
    "|_create_lookups|create_lookup|_create_embedding_kernel|init_parameters"
    "|_init_fbgemm_regroup|_apply_split|_apply_cache_state"
)
# Not model_parallel.py: it wraps every forward pass, dense layers included.
_EMBEDDING_FILES = (
    r"torchrec/distributed/(embedding_lookup|embeddingbag|batched_embedding_kernel)\.py$"
    r"|torchrec/distributed/(embedding_sharding\.py$|sharding/)"
    r"|fbgemm_gpu/split_table_batched_embeddings_ops_(training|training_common|common)\.py$"
    r"|trainer_hooks/(ssd/|torchrec/custom_)"
)
# Each is a category, a pattern for a function's name and one for its file. Of all the rules that
# the frames of a stack meet, the first one here decides.
_RULES = (
    ("EMBEDDING", f"^({_EMBEDDING_FUNCTIONS})$", f"(^|/)({_EMBEDDING_FILES})"),
    ("optimizer", "(?i)optimizer", "(^|/)(torch|torchrec)/optim/"),
    ("backward", "(?i)backward|^autograd::engine|^torch::autograd::Engine", None),
    ("activation", "(?i)forward", None),
    ("parameter", "(?i)param", "(^|/)torch/nn/(parameter|init)\\.py$"),
)
_CATEGORIES = (*(category for category, _, _ in _RULES), "other")
_OTHER = len(_RULES)
_PARAMETER = _CATEGORIES.index("parameter")
_PYTHON_FRAME = re.compile(r"(.*)\(\d+\): (.*)")


@dataclass(frozen=True)
class Allocations:
    """Bytes by category: EMBEDDING, optimizer, backward, activation, parameter and other."""

    allocated: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_CATEGORIES, 0))
    """All that was allocated while the trace ran."""
    live: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_CATEGORIES, 0))
    """What had not been freed at its end."""


def attribute_allocations(trace: Any) -> Allocations:
    """Sort the allocations of a CPU trace or of a CUDA memory snapshot into categories.

    A CPU trace is a finished `torch.profiler.profile(profile_memory=True, with_stack=True)`, or the
    path of its `export_chrome_trace`. A snapshot is what `torch.cuda.memory._snapshot()` returns.

    An allocation goes to the first category that any frame of its stack fits:

    - `EMBEDDING`: TorchRec's sharding and lookups, FBGEMM's training TBE, or SSD-backed tables.
    - `optimizer`: a name with "optimizer", or a file of `torch.optim` or `torchrec.optim`.
    - `backward`: a name with "backward", or the autograd engine.
    - `activation`: a name with "forward".
    - `parameter`: a name with "param", or the construction of a `torch.nn` layer.
    - `other`: none of these.
    """
    if hasattr(trace, "export_chrome_trace"):
        with tempfile.TemporaryDirectory() as folder:
            trace.export_chrome_trace(path := f"{folder}/trace.json")
            return attribute_allocations(path)
    if isinstance(trace, str | PathLike):
        try:
            trace = json.loads(Path(trace).read_bytes())
        except (OSError, ValueError) as error:
            raise InvalidInputError(
                f"cannot read {str(trace)!r} as a JSON trace: {error}"
            ) from None
    if isinstance(trace, Mapping) and "traceEvents" in trace:
        return _of_trace(trace["traceEvents"])
    if isinstance(trace, Mapping) and "segments" in trace:
        return _of_snapshot(trace)
    raise InvalidInputError(
        "expected a torch.profiler.profile, its Chrome trace or the result of "
        f"torch.cuda.memory._snapshot(), not this {type(trace).__name__}"
    )


@lru_cache(maxsize=65_536)
def _priority(function: str, file: str) -> int:
    """The position in `_CATEGORIES` of the first rule that one frame meets."""
    file = file.replace("\\", "/")
    for position, (_, functions, files) in enumerate(_RULES):
        if re.search(functions, function) or (files and re.search(files, file)):
            return position
    # A layer allocates its weights before it wraps them in a Parameter.
    return _PARAMETER if function == "__init__" and "torch/nn/modules/" in file else _OTHER


def _of_snapshot(snapshot: Mapping[str, Any]) -> Allocations:
    def category(entry: Mapping[str, Any]) -> str:
        priorities = (
            _priority(frame["name"], frame["filename"]) for frame in entry.get("frames", ())
        )
        return _CATEGORIES[min(priorities, default=_OTHER)]

    result = Allocations()
    for block in (block for segment in snapshot["segments"] for block in segment["blocks"]):
        if block["state"] == "active_allocated":
            result.live[category(block)] += block.get("requested_size", block["size"])
    for entry in (entry for device in snapshot.get("device_traces", ()) for entry in device):
        if entry["action"] == "alloc":
            result.allocated[category(entry)] += entry["size"]
    return result


def _of_trace(events: list[dict[str, Any]]) -> Allocations:
    threads: dict[object, list[dict[str, Any]]] = defaultdict(list)
    for event in events:
        if event.get("name") == "[memory]" or event.get("cat") in ("python_function", "cpu_op"):
            threads[event["pid"], event["tid"]].append(event)
    changes = sorted(
        (change for thread in threads.values() for change in _changes(thread)),
        key=lambda change: change[0],
    )
    if not changes or not any(event.get("cat") == "python_function" for event in events):
        raise InvalidInputError(
            "the trace has no allocations or no stacks; "
            "profile with profile_memory=True and with_stack=True"
        )
    result = Allocations()
    live: dict[object, tuple[str, int]] = {}
    for _, address, size, category in changes:
        if size > 0:
            result.allocated[category] += size
            live[address] = category, size
        else:
            live.pop(address, None)  # None: it was allocated before the trace began
    for category, size in live.values():
        result.live[category] += size
    return result


def _changes(events: Iterable[dict[str, Any]]) -> Iterator[tuple[float, object, int, str]]:
    """The time, address, size and category of each of one thread's allocations and frees."""
    stack: list[
        tuple[float, int]
    ] = []  # each open call's end, and the priority of the stack up to it
    for event in sorted(events, key=lambda event: (event["ts"], -event.get("dur", 0))):
        while stack and stack[-1][0] < event["ts"]:
            stack.pop()
        priority = stack[-1][1] if stack else _OTHER
        if event["name"] == "[memory]":
            about = event["args"]
            address = about.get("Device Type"), about.get("Device Id"), about["Addr"]
            yield event["ts"], address, about["Bytes"], _CATEGORIES[priority]
        else:
            frame = _PYTHON_FRAME.fullmatch(event["name"])
            file, function = frame.groups() if frame else ("", event["name"])
            stack.append(
                (event["ts"] + event.get("dur", 0), min(priority, _priority(function, file)))
            )
