"""`resume`: goes on from the newest whole step that the server has, and streams from there."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from ps_client import Client
from ps_client.sources.edited import EditedSource
from ps_client.sources.source import Source
from ps_core.errors import ConflictError
from trainer_hooks.base.options import Stateful, StreamOptions, with_defaults
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.checkpoint.name_map import Naming
from trainer_hooks.checkpoint.plan import Request
from trainer_hooks.checkpoint.restore import load
from trainer_hooks.checkpoint.start import FIRST_RUN, Start, find_start
from trainer_hooks.model import attachment, discovery
from trainer_hooks.model.settings import Settings, ssd_modules_of
from trainer_hooks.stream.origin import Origin
from trainer_hooks.stream.stream import Stream
from trainer_hooks.stream.trainer_state import SavedState, stateful_key

_log = logging.getLogger(__name__)


def resume(
    model: nn.Module,
    address: str | None = None,
    *,
    optimizers: Sequence[torch.optim.Optimizer] = (),
    stateful: Mapping[str, Stateful] | None = None,
    must_exist: bool = False,
    **options: Any,
) -> Stream:
    """Load the newest whole step of this model and all that goes with it, and then `attach`.

    `stream.step` says where to go on, and is 0 if no shard has a trace of the model, which
    `must_exist` forbids. It raises if the server cannot be reached, or has the model but no whole
    step of it. Call it once the model, the
    optimizers and the `stateful` objects are built. For a sharded or DDP model it is a collective.
    """
    discovery.check_model(model)
    given = {"address": address, "optimizers": optimizers, "stateful": stateful}
    chosen = with_defaults(**options, **{name: value for name, value in given.items() if value})
    chosen = replace(
        chosen,
        stateful=chosen.stateful or {},
        group=chosen.group or discovery.group_of(model, dense=chosen.dense),
    )
    if attachment.streams_of(model):
        raise ConflictError(
            "this model already has a stream; call resume() in place of attach(), before the first "
            "forward pass, and build SSD-backed tables without enable_raw_embedding_streaming"
        )
    ranks = Ranks(chosen.group)
    client = Client(
        chosen.address, chosen.model_name, credentials=chosen.credentials, timeout=chosen.timeout
    )
    with client, ExitStack() as cleanup:
        found = ranks.together(
            lambda: None if ranks.rank else find_start(client, must_exist=must_exist)
        )
        fields = ranks.gather(found and asdict(found))[0]
        point = Start(**fields) if fields else None
        if point:
            source = ranks.together(lambda: point.open(client, cleanup))
            origin = _load(model, chosen, source, ranks, point)
        else:
            origin = _begin(model, chosen)
    stream = attachment.open_stream(model, chosen, origin)
    # A kill before the first snapshot must leave this very step to go on from.
    is_stored = point is not None and bool(point.snapshot or point.world_size)
    if origin.keeps_edits or (chosen.snapshot_every and not is_stored):
        try:
            stream._snapshot_patiently()
        except BaseException:
            stream._close_and_log()
            raise
    return stream


def _begin(model: nn.Module, options: StreamOptions) -> Origin:
    for _, bags in ssd_modules_of(model):
        bags._reset_if_crashed()  # as by a run that died before its first snapshot
    return Origin(run_prefix=FIRST_RUN if options.snapshot_every else "")


def _load(
    model: nn.Module, options: StreamOptions, source: Source, ranks: Ranks, point: Start
) -> Origin:
    settings, stateful = Settings(model, options.optimizers), options.stateful or {}
    saved = SavedState(source, point.world_size) if point.world_size else None
    same_ranks = point.world_size == ranks.size

    def read() -> dict[str, Any]:
        state = saved.of_rank(ranks.rank % saved.world_size) if saved else {}
        if missing := [name for name in stateful if stateful_key(name) not in state]:
            raise ConflictError(
                f"{point} has no state for {missing[0]!r} of `stateful`; leave it out to go on "
                "without. Nothing was restored"
            )
        if "param_groups" in state:
            settings.check(state)
        return state

    def apply() -> None:
        for prefix, bags in ssd_modules_of(model):
            bags._load_ages(prefix, source)
        if saved and "param_groups" in state:
            settings.load(state, map(saved.of_rank, range(saved.world_size)), same=same_ranks)
        for name, each in stateful.items():
            each.load_state_dict(state[stateful_key(name)])
        if saved and ranks.rank < saved.world_size:  # a new rank must not repeat another's numbers
            on_host, *on_gpu = state["generators"]
            torch.set_rng_state(on_host)
            if on_gpu and torch.cuda.is_available():
                torch.cuda.set_rng_state(on_gpu[0])

    state = ranks.together(read)
    request = Request(str(source), Naming(), strict=True, needs_state=True)
    load(
        model,
        source,
        request,
        StreamOptions(optimizer_state=True, optimizers=options.optimizers, dense=options.dense),
        ranks,
    )
    ranks.together(apply)
    if not saved:
        warnings.warn(
            f"{point} was not saved for resuming, so learning rates and random generators are as "
            "this program made them",
            stacklevel=3,
        )
    elif not same_ranks and stateful:
        warnings.warn(
            f"{point} is of {saved.world_size} ranks and this run has {ranks.size}, so rank r "
            f"loads the `stateful` objects of rank r % {saved.world_size}",
            stacklevel=3,
        )
    _log.info("resuming model %r from %s", source.model, point)
    origin = attachment.take_origin(model, options)
    return replace(
        origin,
        # Under other ranks, state that belongs to a row's slices may have been averaged.
        snapshot=point.snapshot if same_ranks else None,
        preserve=point.snapshot is None,
        keeps_edits=isinstance(source, EditedSource),
    )
