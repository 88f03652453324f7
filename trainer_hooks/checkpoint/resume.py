"""`resume`: goes on from the newest whole step that the server has, and streams from there."""

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ps_client import Client
from ps_client.backup.stand_in import backup_url
from ps_client.sources.edited import EditedSource
from ps_client.sources.fleet import FleetSource, tables_by_shard
from ps_client.sources.loader import load_missing_keys
from ps_client.sources.source import Source
from ps_core.errors import ConflictError, NotReadyError
from trainer_hooks.base.options import Stateful, StreamOptions, installed, with_defaults
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.checkpoint.job_loader import JobLoader
from trainer_hooks.checkpoint.name_map import Naming
from trainer_hooks.checkpoint.plan import Request
from trainer_hooks.checkpoint.restore import load
from trainer_hooks.checkpoint.saved_state import SavedState
from trainer_hooks.checkpoint.start import FIRST_RUN, Start, find_start
from trainer_hooks.model import attachment, discovery
from trainer_hooks.model.job_state import JobState
from trainer_hooks.model.ssd_modules import ssd_modules_of
from trainer_hooks.stream.origin import Origin
from trainer_hooks.stream.stream import Stream

_log = logging.getLogger(__name__)


def resume(
    model: nn.Module,
    address: str | None = None,
    *,
    optimizers: Sequence[torch.optim.Optimizer] = (),
    stateful: Mapping[str, Stateful] | None = None,
    backup: "str | os.PathLike[str] | None" = None,
    must_exist: bool = False,
    **options: Any,
) -> Stream:
    """Load the newest whole step of this model and all that goes with it, and then `attach`.

    Train with `for step in stream.steps(total)`. That starts at 0 if no shard has a trace of the
    model, which `must_exist` forbids. It raises if the server cannot be reached, or has the model
    but no whole step of it. Call it once the model, its optimizers and the `stateful` objects are
    built; optimizers and schedulers that are not passed in are found. For a sharded or DDP model it
    is a collective.

    `backup` is the URL of `ps-inspect backup`, by default `PS_BACKUP`. Most rows are then read from
    its files. If the shards have lost what it holds, training goes on from there and refills them.

    Training raises once the stream can no longer save, unless `stop_on_error` is False.
    """
    discovery.check_model(model)
    given = {"address": address, "optimizers": optimizers, "stateful": stateful}
    options = {"stop_on_error": installed.get("stop_on_error", True)} | options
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
    job, loaded = ranks.together(lambda: JobState(model, chosen, ranks)), dict[str, Any]()
    client = Client(
        chosen.address, chosen.model_name, credentials=chosen.credentials, timeout=chosen.timeout
    )
    with client, ExitStack() as cleanup:
        found = ranks.together(
            lambda: (
                None
                if ranks.rank
                else find_start(client, backup_url(backup), must_exist=must_exist)
            )
        )
        fields = ranks.gather(found and asdict(found))[0]
        point = Start(**fields) if fields else None
        if point:
            source = ranks.patiently(lambda: point.open(client, backup_url(backup), cleanup))
            origin, loaded = _load(model, job, source, ranks, point)
            if point.backup:  # no trainer sends keys, so later backups would lack them
                load_keys = partial(load_missing_keys, takeover=bool(chosen.takeover))
                ranks.together(lambda: None if ranks.rank else load_keys(source, client))
        else:
            origin = _begin(model, chosen)
    stream = attachment.open_stream(model, chosen, origin, job, loaded)
    # A kill before the first snapshot must leave this very step to go on from.
    is_stored = point is not None and bool(point.snapshot or point.world_size)
    is_new_to_the_shards = origin.keeps_edits or (point is not None and point.backup)
    if is_new_to_the_shards or (chosen.snapshot_every and not is_stored):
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
    model: nn.Module, job: JobState, source: Source, ranks: Ranks, point: Start
) -> tuple[Origin, dict[str, Any]]:
    """Also gives this rank's state, as it was loaded."""
    options, same_ranks = job.options, point.world_size == ranks.size
    saved = SavedState(source, point.world_size) if point.world_size else None
    if not saved and SavedState.is_kept(source):
        raise NotReadyError(
            f"{point} was saved inside a step or after a signal, and so lacks the trainer's "
            "state; use restore() and attach() to go on without it, and from then on write the "
            "loop as `for step in stream.steps(total):`"
        )
    loader = ranks.patiently(lambda: JobLoader(job, saved, ranks, str(point)))

    def apply() -> None:
        for prefix, bags in ssd_modules_of(model):
            bags._load_ages(prefix, source)
        loader.load()

    request = Request(str(source), Naming(), strict=True, needs_state=True)
    wanted = StreamOptions(
        optimizer_state=True,
        optimizers=loader.optimizers,
        dense=options.dense,
        stateful={} if loader.has_every_table else None,
    )
    since = ranks.together(lambda: point.snapshot or _live_cursors(source))
    load(model, source, request, wanted, ranks)
    ranks.together(loader.rehearse)
    ranks.patiently(apply)
    if not saved:
        warnings.warn(
            f"{point} was not saved for resuming, so learning rates and random generators are as "
            "this program made them",
            stacklevel=3,
        )
    elif not same_ranks and options.stateful:
        warnings.warn(
            f"{point} is of {saved.world_size} ranks and this run has {ranks.size}, so rank r "
            f"loads the `stateful` objects of rank r % {saved.world_size}",
            stacklevel=3,
        )
    _log.info("resuming model %r from %s", source.model, point)
    origin = attachment.take_origin(model, options)
    origin = replace(
        origin,
        # Under other ranks, state that belongs to a row's slices may have been averaged.
        since=since if same_ranks and not point.backup else None,
        preserve=point.snapshot is None,
        keeps_edits=isinstance(source, EditedSource),
    )
    return origin, loader.state


def _live_cursors(source: Source) -> list[bytes]:
    assert isinstance(source, FleetSource)
    return [answer.cursor for answer in tables_by_shard(source.client)]
