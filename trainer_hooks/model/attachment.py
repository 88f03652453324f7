"""`attach`: gives a model its stream, or finds the one that it has."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ps_client import Client
from ps_client.backup.source import BackupSource
from ps_client.sources.source import Source
from ps_core.errors import ConflictError, InvalidInputError
from ps_core.module_names import unwrap
from trainer_hooks.base.modules import is_embedding, saved_names
from trainer_hooks.base.options import StreamOptions, with_defaults
from trainer_hooks.base.part import Streamable
from trainer_hooks.capture.inventory import Inventory
from trainer_hooks.capture.tbe import is_tbe
from trainer_hooks.model import discovery
from trainer_hooks.model.job_state import JobState
from trainer_hooks.stream.origin import Origin
from trainer_hooks.stream.stream import Stream

attached: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""Models that have had a stream, which `install` must not open again once it is closed."""


@dataclass(frozen=True)
class Attachment:
    model: nn.Module
    stream: Stream
    inventory: Inventory


_open: list[Attachment] = []
_restored = weakref.WeakKeyDictionary[nn.Module, tuple[tuple[str | None, str], Origin]]()


def attach(model: nn.Module, address: str | None = None, **options: Any) -> Stream:
    """Stream a model's tables and its other tensors, or return the stream that already does.

    If any table has `enable_raw_embedding_streaming`, those without it are left out. Nothing is
    sent before the first training update or `flush()`. `options` are those of `StreamOptions`.

    For a sharded or DDP model the first call is a collective, which every rank must make.
    """
    discovery.check_model(model)
    if address is not None:
        options["address"] = address
    chosen = with_defaults(**options)
    if attachment := attachment_of(model):
        _check_covers(model, attachment.model, attachment.stream)
        _check_same_options(attachment.stream, chosen, options)
        return attachment.stream
    owners = [module for module in discovery.modules_of(model) if _own_stream(module)]
    if len(set(owners)) > 1:
        raise ConflictError(
            f"{len(set(owners))} modules of this model each run a stream of their own; build them "
            "without enable_raw_embedding_streaming, and attach() streams them together"
        )
    if owners and (stream := _own_stream(owners[0])):
        _check_same_options(stream, chosen, options)
        if stream.started:
            _check_covers(model, owners[0], stream)
        else:
            _add_model(model, stream, without=owners[0])
        return stream
    return open_stream(model, chosen, take_origin(model, chosen))


def open_stream(
    model: nn.Module,
    options: StreamOptions,
    origin: Origin,
    job: JobState | None = None,
    loaded: Mapping[str, Any] | None = None,
) -> Stream:
    """`resume` gives the job that it has found, and the state that it has `loaded` into it."""
    options = replace(
        options, group=options.group or discovery.group_of(model, dense=options.dense)
    )
    stream = Stream(options, origin, whole_model=options.dense)
    try:
        _add_model(model, stream, job=job, loaded=loaded)
        if options.stateful is not None:  # refuse state that cannot be stored before training
            stream._ranks.patiently(stream._steps.capture)
    except BaseException:
        stream.close()
        raise
    return stream


def note_restored(model: nn.Module, source: Source, step: int, *, all_of_it: bool) -> None:
    """The model's next stream counts on from `step`, and sends only what `source` lacks."""
    schemas = {name: table.schema for name, table in source.tables.items()}
    order = source.backup.head.order if isinstance(source, BackupSource) else 0
    origin = Origin(step, schemas, continues=all_of_it, base=source.info, order=order)
    _restored[unwrap(model)] = (source.address, source.model), origin
    found = attachment_of(model)
    stream = found.stream if found and found.model is unwrap(model) else None
    if stream := stream or _own_stream(model):
        origin = take_origin(model, stream.options)
        if not stream.started:  # or else its steps go on as they are, until `set_step`
            stream._origin = origin
            stream._jump_to(step)
        elif origin.continues and origin.base:
            stream._rewind(origin.base)


def take_origin(model: nn.Module, options: StreamOptions) -> Origin:
    """What `note_restored` recorded. A stream to another model gets only the step."""
    if (found := _restored.pop(unwrap(model), None)) is None:
        return Origin()
    source, origin = found
    with Client(options.address, options.model_name, credentials=options.credentials) as client:
        # A backup has no address, so it counts as the model of its name on any shards.
        is_ours = source in ((client.address, client.model), (None, client.model))
    return origin if is_ours else Origin(origin.step)


def attachment_of(model: nn.Module) -> Attachment | None:
    """The open stream of this model, of a model around it, or of one inside it."""
    if not _open:
        return None
    inside = set(discovery.modules_of(model))
    return next(
        (a for a in _open if a.model in inside or model in discovery.modules_of(a.model)), None
    )


def streams_of(model: nn.Module) -> list[Stream]:
    attachment = attachment_of(model)
    own = map(_own_stream, discovery.modules_of(model))
    streams = [attachment.stream if attachment else None, *own]
    return [stream for stream in dict.fromkeys(streams) if stream]


def _own_stream(module: nn.Module) -> Stream | None:
    stream = getattr(module, "stream", None) if isinstance(module, Streamable) else None
    return stream if isinstance(stream, Stream) and not stream.closed else None


def _add_model(
    model: nn.Module,
    stream: Stream,
    without: nn.Module | None = None,
    job: JobState | None = None,
    loaded: Mapping[str, Any] | None = None,
) -> None:
    binding, ranks = stream._binding, stream._ranks
    state = job or ranks.together(lambda: JobState(model, binding.options, ranks))
    inventory = ranks.together(
        lambda: discovery.find_parts(model, binding, ranks, without=without, found=state.found)
    )
    stream._add(inventory.tables, inventory.dense)
    stream._loop.checks += inventory.checks
    modules = list(discovery.modules_of(model))
    binding.clock.open_step.watch_buffers(modules)
    state.watch(inventory, binding.cleanup)
    ranks.together(lambda: stream._steps.begin(state, modules, loaded or {}, stream._origin.base))
    if not any(ranks.gather(any(part is not stream._state for part in stream._parts))):
        raise InvalidInputError(f"this {type(model).__name__} has nothing to stream")
    attachment = Attachment(unwrap(model), stream, inventory)
    attached.add(attachment.model)
    _open.append(attachment)
    binding.cleanup.callback(_open.remove, attachment)


def _check_covers(model: nn.Module, streamed: nn.Module, stream: Stream) -> None:
    """The stream of one module must not pass for that of a larger model."""
    covered = set(discovery.modules_of(streamed))
    for module in discovery.modules_of(model):
        is_table = isinstance(module, Streamable) or is_embedding(module) or is_tbe(module)
        is_dense = stream.options.dense and saved_names(module)
        if (is_table or is_dense) and module not in covered:
            raise ConflictError(
                f"the running stream covers only this model's {type(streamed).__name__}, and "
                f"leaves out its {type(module).__name__}; to stream all of it, attach() the whole "
                "model before the first forward pass, or attach() that part to get its stream"
            )


def _check_same_options(stream: Stream, chosen: StreamOptions, asked: dict[str, Any]) -> None:
    running = replace(stream.options, address=stream.address, model_name=stream.model_name)
    for name in asked:
        if getattr(chosen, name) not in (getattr(running, name), getattr(stream.options, name)):
            raise ConflictError(
                f"this model already streams, with another {name}; call attach() before the "
                "first forward pass, or close that stream first"
            )
