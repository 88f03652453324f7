"""`restore`: from the server back into a model, however either is sharded."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress as Bar
from torch import nn

from ps_client import Client, Credentials
from ps_core.arrays import Array
from ps_core.batch import RowBatch
from ps_core.errors import ConflictError, InvalidInputError, NotFoundError, NotReadyError
from ps_core.names import matches
from ps_core.schema import Progress, TableInfo, TableSchema
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.options import StreamOptions, with_defaults
from trainer_hooks.base.part import Binding, DynamicPart, Part, before_full_send
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.capture.inventory import Inventory
from trainer_hooks.model import attachment, discovery
from trainer_hooks.streaming.verify import same_shape

_log = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 10


def restore(
    model: nn.Module,
    address: str | None = None,
    *,
    model_name: str | None = None,
    credentials: Credentials | None = None,
    snapshot: str | None = None,
    optimizer_state: bool | None = None,
    optimizers: Sequence[torch.optim.Optimizer] = (),
    accept_unsettled: bool = False,
    dense: bool | None = None,
    progress: bool = True,
    group: "dist.ProcessGroup | None" = None,
) -> int:
    """Load the model from the server, or from one of its snapshots, and return the step.

    The state of fused optimizers comes along if the server has it; `optimizer_state=True` insists,
    and False declines. The state of `optimizers` is always required. Unless all ranks of the last
    run flushed at one step, this raises `NotReadyError`, or needs `accept_unsettled`.

    The server and the ranks default to those of the model's stream, or else of `install`.
    All checks come before the model is touched. For a sharded or DDP model it is a collective.
    """
    discovery.check_model(model)
    streams = attachment.streams_of(model)
    defaults = streams[0].options if streams else with_defaults()
    options = StreamOptions(
        optimizer_state=optimizer_state is not False,
        optimizers=optimizers,
        dense=defaults.dense if dense is None else dense,
    )
    # Streams stay held until the last check, and until the parts know whether all went well.
    with ExitStack() as held, ExitStack() as cleanup:
        client = Client(
            address or defaults.address,
            model_name or defaults.model_name,
            credentials=credentials or defaults.credentials,
        )
        source = _Source(cleanup.enter_context(client), snapshot)
        binding = Binding(StepClock(), options, cleanup, watch=False)
        ranks = Ranks(group or defaults.group or discovery.group_of(model))
        inventory = ranks.together(lambda: discovery.find_parts(model, binding, ranks))
        needs_state = bool(optimizer_state or options.optimizers)
        loads = ranks.together(lambda: _plan(source, inventory, needs_state))
        if not any(ranks.gather(len(loads))):
            raise InvalidInputError(f"this {type(model).__name__} has nothing to restore")
        before = _progress([load.table for load in loads], ranks)
        if not before.settled and not accept_unsettled:
            raise NotReadyError(
                f"model {client.model!r} is still changing, or its ranks stopped at different "
                f"steps (all had delivered step {before.step}); flush on every rank, restore a "
                "snapshot, or pass accept_unsettled=True to take rows of mixed steps"
            )
        ranks.together(lambda: _check_rows(source, inventory, loads))
        step = before.step or 0
        show = progress and ranks.rank == 0
        for stream in streams:
            if stream.started or snapshot is not None:
                held.callback(stream.resend)
            held.enter_context(stream._clock.changing())
        ranks.together(lambda: _load(model, source, inventory, loads, step, show))
        if not accept_unsettled:
            now = ranks.together(lambda: _current(source, loads))
            if _progress(now, ranks) != before:
                raise NotReadyError(
                    f"model {client.model!r} changed on the server while it was being restored, "
                    "so this model now holds rows of mixed steps; restore a snapshot instead"
                )
        stored = ranks.together(source.tables).values()
    attachment.note_restored(model, client, step, stored)
    return step


@dataclass(frozen=True)
class _Load:
    part: Part
    table: TableInfo
    state: bool

    @property
    def span(self) -> dict[str, int]:
        return {"first": self.part.id_range.first, "last": self.part.id_range.last}

    @property
    def rows(self) -> int | None:
        """How many there must be, unless rows come and go."""
        if isinstance(self.part, DynamicPart) or self.table.num_rows is None:
            return None
        ids = self.part.id_range
        return min(ids.last + 1, self.table.num_rows) - max(ids.first, 0)


@dataclass(frozen=True)
class _Source:
    client: Client
    snapshot: str | None

    def tables(self) -> dict[str, TableInfo]:
        return {table.name: table for table in self.client.tables(snapshot=self.snapshot)}

    def tensor(self, name: str) -> Array:
        batches = self.client.scan(name, snapshot=self.snapshot)
        return np.concatenate([batch.rows for batch in batches])

    def batches(self, load: _Load) -> Iterator[RowBatch]:
        for batch in self.client.scan(
            load.table.name,
            columns=load.part.columns,
            state=load.state,
            snapshot=self.snapshot,
            **load.span,
        ):
            yield batch.take(load.part.id_range.holds(batch.ids))


def _plan(source: _Source, inventory: Inventory, needs_state: bool) -> list[_Load]:
    stored, model = source.tables(), source.client.model
    loads, missing, different = [], [], []
    for part in (*inventory.tables, *inventory.dense, *inventory.replicas):
        mine = part.schema
        table = _counterpart(part, stored)
        if table is None:
            missing.append(repr(mine.name))
        elif table.loading:
            raise NotReadyError(
                f"table {table.name!r} is loading: a trainer's full send has not ended, so rows "
                "may be missing or old; wait for it, or restore a snapshot"
            )
        elif not same_shape(mine, table):
            different.append(f"{mine.name!r} is {_describe(mine)} here, {_describe(table)} there")
        else:
            state = bool(mine.state) and set(mine.state) == set(table.state)
            if mine.state and not state and (needs_state or table.state):
                different.append(
                    f"{mine.name!r} needs the optimizer state {_fields(mine)}, but has "
                    f"{_fields(table)} there (stream with optimizer_state=True, or restore with "
                    "optimizer_state=False)"
                )
            loads.append(_Load(part, table, state))
    if missing:
        raise NotFoundError(
            f"model {model!r} on {source.client.address} has {len(stored)} tables, and lacks "
            f"{_some(missing)}; check the address and the model name. Nothing was restored"
        )
    if different:
        raise ConflictError(f"model {model!r} differs: {_some(different)}. Nothing was restored")
    return loads


def _counterpart(part: Part, stored: dict[str, TableInfo]) -> TableInfo | None:
    name = part.schema.name
    if name in stored or part.schema.state_key or part.schema.kind != "embedding":
        return stored.get(name)
    # A module that streamed by itself did not know where in the model it sits.
    similar = [t for t in stored.values() if matches(name, t.name) or matches(t.name, name)]
    return similar[0] if len(similar) == 1 and not similar[0].state_key else None


def _progress(tables: list[TableInfo], ranks: Ranks) -> Progress:
    everyone = ranks.gather([astuple(progress) for progress in {t.progress for t in tables}])
    return Progress.of_tables(Progress(*fields) for theirs in everyone for fields in theirs)


def _current(source: _Source, loads: list[_Load]) -> list[TableInfo]:
    """The same tables now. One that was dropped, rolled back or reloaded is not settled."""
    stored = source.tables()
    pairs = [(load.table, stored.get(load.table.name)) for load in loads]
    return [
        now
        if now and now.id == then.id and not now.loading
        else replace(then, progress=replace(then.progress, settled=False))
        for then, now in pairs
    ]


def _check_rows(source: _Source, inventory: Inventory, loads: list[_Load]) -> None:
    gaps = []
    for load in loads:
        if load.rows and load.part.id_range.modulus == 1:
            count = source.client.count(load.table.name, snapshot=source.snapshot, **load.span)
            if count < load.rows:
                gaps.append(f"{load.rows - count} of the {load.rows} rows of {load.table.name!r}")
    if gaps:
        raise NotFoundError(
            f"the server lacks {_some(gaps)} that this rank needs; was it streamed with "
            "full_send=False? Nothing was restored"
        )
    if problems := [found for check in inventory.restore_checks if (found := check(source.tensor))]:
        raise ConflictError(f"{_some(problems)}. Nothing was restored")


def _load(
    model: nn.Module,
    source: _Source,
    inventory: Inventory,
    loads: list[_Load],
    step: int,
    show: bool,
) -> None:
    running = attachment.attachment_of(model)
    for prepare in inventory.before_restore:
        prepare()
    with Bar(console=Console(stderr=True), disable=not show) as bar:
        task = bar.add_task("Restoring", total=sum(load.rows or 1 for load in loads))
        for load in loads:
            if isinstance(load.part, DynamicPart):
                load.part.clear(step)
            for batch in source.batches(load) if load.rows != 0 else ():
                if len(batch):
                    load.part.write(batch)
                bar.advance(task, len(batch) if load.rows else 0)
            bar.advance(task, 0 if load.rows else 1)
        for finish in inventory.after_restore + (
            running.inventory.after_restore if running else []
        ):
            finish(step)
    loaded = {load.part.schema.name for load in loads}
    for part in running.inventory.tables if running else ():
        if part.schema.name in loaded:  # the server has these rows, or `restore` resends them
            before_full_send(part)
    _log.info("restored %d tables of model %r at step %d", len(loads), source.client.model, step)


def _describe(schema: TableSchema) -> str:
    shape = (schema.num_rows, schema.dim) if schema.shape is None else schema.shape
    return f"{schema.dtype} {shape}{' with raw ids' * schema.raw_ids}"


def _fields(schema: TableSchema) -> str:
    return ", ".join(f"{f.name!r}{' per row' * f.per_row}" for f in schema.state) or "none"


def _some(problems: list[str]) -> str:
    problems = list(dict.fromkeys(problems))
    more = len(problems) - _PROBLEMS_SHOWN
    return "; ".join(problems[:_PROBLEMS_SHOWN]) + (f"; and {more} more" if more > 0 else "")
