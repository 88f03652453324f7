"""`restore`: from the server back into a model, however either is sharded."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress as Bar
from torch import nn

from ps_client import Client, Credentials
from ps_client.ahead import map_ahead
from ps_client.sources.source import Read, Source
from ps_core import wire
from ps_core.errors import ConflictError, InvalidInputError, NotFoundError, NotReadyError
from ps_core.schema import Progress, TableInfo, TableSchema
from ps_core.v1 import data_pb2
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.options import StreamOptions, with_defaults
from trainer_hooks.base.part import Binding, DynamicPart, Part, before_full_send
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.capture.inventory import Inventory
from trainer_hooks.checkpoint.agreed_source import open_agreed
from trainer_hooks.checkpoint.name_map import Naming
from trainer_hooks.checkpoint.plan import Plan, Request, Restored, make_plan, shortlist
from trainer_hooks.model import attachment, discovery

_log = logging.getLogger(__name__)

_COUNTS = 8
"""How many tables are counted at once, of those that are not known to have every row."""


def restore(
    model: nn.Module,
    address: str | None = None,
    *,
    model_name: str | None = None,
    credentials: Credentials | None = None,
    snapshot: str | None = None,
    label: str | None = None,
    backup: "str | os.PathLike[str] | None" = None,
    strict: bool = True,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    optimizer_state: bool | None = None,
    optimizers: Sequence[torch.optim.Optimizer] = (),
    accept_unsettled: bool = False,
    dense: bool | None = None,
    progress: bool = True,
    group: "dist.ProcessGroup | None" = None,
) -> int:
    """Load the model from the server, a snapshot or a label, and return the step.

    The state of fused optimizers comes along if the server has it; `optimizer_state=True` insists,
    and False declines. The state of `optimizers` is always required. Unless all ranks of the last
    run flushed at one step, this raises `NotReadyError`, or needs `accept_unsettled`.

    For a warm start, `strict=False` loads what fits, `include` and `exclude` choose among the
    model's names, and `rename` maps the server's names to them. With any of these the step is a
    `Restored`, which says what was loaded and left.

    `backup` is the URL of `ps-inspect backup`, by default `PS_BACKUP`. Most rows are then read from
    its files, and the shards send only those that differ. If the shards have lost what is asked
    for, the backup stands in. A backup that is given here also stands in if the shards cannot be
    reached, or hold another model of the same name.

    The server and the ranks default to those of the model's stream, or else of `install`.
    All checks come before the model is touched. For a sharded or DDP model it is a collective.

    It raises `NotFoundError` if the server lacks tables or rows, and `ConflictError` if shapes,
    types or optimizer state differ. `progress` shows a bar on the first rank.
    """
    discovery.check_model(model)
    naming = Naming.of(include, exclude, rename)
    streams = attachment.streams_of(model)
    defaults = streams[0].options if streams else with_defaults()
    options = StreamOptions(
        optimizer_state=optimizer_state is not False,
        optimizers=optimizers,
        dense=defaults.dense if dense is None else dense,
    )
    with ExitStack() as cleanup:
        client = Client(
            address or defaults.address,
            model_name or defaults.model_name,
            credentials=credentials or defaults.credentials,
        )
        ranks = Ranks(group or defaults.group or discovery.group_of(model, dense=options.dense))
        cleanup.enter_context(client)
        source = open_agreed(client, snapshot, label, backup, ranks, cleanup)
        request = Request(str(source), naming, strict, bool(optimizer_state or options.optimizers))
        result = load(model, source, request, options, ranks, accept_unsettled, progress)
    # A plain int otherwise, since `torch.load` and YAML take no other kind.
    return int(result) if strict and naming == Naming() else result


def load(
    model: nn.Module,
    source: Source,
    request: Request,
    options: StreamOptions,
    ranks: Ranks,
    accept_unsettled: bool = False,
    progress: bool = True,
) -> Restored:
    """Load any source into the model, which is not touched until every check has passed."""
    # Streams stay held until the last check, and until the parts know whether all went well.
    with ExitStack() as held, ExitStack() as cleanup:
        binding = Binding(StepClock(), options, cleanup, watch=False)
        current = [table for table in source.tables.values() if not table.leftover]
        is_stored = partial(request.naming.has_source, stored=current)
        inventory = ranks.together(
            lambda: discovery.find_parts(model, binding, ranks, is_stored=is_stored)
        )
        if not (schemas := _all_schemas(inventory)):
            raise InvalidInputError(f"this {type(model).__name__} has nothing to restore")
        stored = source.tables.values()
        plan = ranks.together(
            lambda: make_plan(schemas, inventory.bundles, stored, request, source.edited)
        )
        before = _progress(plan.sources.values(), ranks)
        if not before.settled and not accept_unsettled:
            raise NotReadyError(
                f"model {source.model!r} is still changing, or its ranks stopped at different "
                f"steps (all had delivered step {before.step}); flush on every rank, restore a "
                "snapshot, or pass accept_unsettled=True to take rows of mixed steps"
            )
        loads = [
            _Load(part, plan.sources[name], name in plan.with_state)
            for part in inventory.parts
            if (name := part.schema.name) in plan.sources
        ]
        gaps = ranks.patiently(lambda: _check_rows(source, inventory, plan, loads, request.strict))
        for name in dict.fromkeys(name for theirs in ranks.gather(gaps) for name in theirs):
            plan.note(name, "the server lacks some of its rows")
        result = plan.result(before.step or 0, stored)
        same_names = all(mine == theirs for mine, theirs in result.loaded.items())
        as_on_server = source.snapshot is None and same_names
        for stream in attachment.streams_of(model):
            if stream.started or not as_on_server:
                held.callback(stream.resend)
            held.enter_context(stream._clock.changing())
        step, show = int(result), progress and ranks.rank == 0
        inventory.restored.update(plan.sources)
        ranks.patiently(lambda: _write_rows(model, source, inventory, loads, step, show))
        if not accept_unsettled:
            ranks.together(lambda: _check_unchanged(source, plan))
        # Before the streams send their rows again, which tells the shards where these came from.
        all_of_it = same_names and not (plan.left or plan.partial)
        attachment.note_restored(model, source, step, all_of_it=all_of_it)
    if ranks.rank == 0:
        level = logging.INFO if plan.is_as_asked else logging.WARNING
        _log.log(level, "restored from %s: %s", source, result.report)
    return result


@dataclass(frozen=True)
class _Load:
    part: Part
    table: TableInfo
    state: bool

    @property
    def read(self) -> Read:
        return Read(self.table.name, self.part.id_range, self.part.columns, self.state)

    @property
    def rows(self) -> int | None:
        """How many rows the part must get, or None if its table's rows come and go."""
        if isinstance(self.part, DynamicPart) or self.table.num_rows is None:
            return None
        held = self.part.id_range
        return max(min(held.last + 1, self.table.num_rows) - max(held.first, 0), 0)


def _all_schemas(inventory: Inventory) -> dict[str, TableSchema]:
    """The schemas of all ranks. Rank 0 sends first, so that shared schemas travel only once."""
    ranks, found = inventory.ranks, dict[str, str]()
    mine = {
        part.schema.name: wire.encode_schema(part.schema).SerializeToString().hex()
        for part in inventory.parts
    }
    for speaks in (ranks.rank == 0, True):
        news = {name: schema for name, schema in mine.items() if speaks and name not in found}
        for theirs in ranks.gather(news):
            found |= theirs
    return {
        name: wire.decode_schema(data_pb2.Schema.FromString(bytes.fromhex(schema)))
        for name, schema in found.items()
    }


def _progress(tables: Iterable[TableInfo], ranks: Ranks) -> Progress:
    """Leftovers of an earlier run have a step of their own, which counts only if no other does."""
    tables = list(tables)
    counted = {table.progress for table in tables if not table.leftover}
    everyone = ranks.gather([astuple(each) for each in counted or {t.progress for t in tables}])
    return Progress.of_tables(Progress(*fields) for theirs in everyone for fields in theirs)


def _check_unchanged(source: Source, plan: Plan) -> None:
    try:
        replace(source, tables={t.name: t for t in plan.sources.values()}).check_unchanged()
    except NotReadyError:
        raise NotReadyError(
            f"model {source.model!r} changed on the server while it was being restored, "
            "so this model now holds rows of mixed steps; restore a snapshot instead"
        ) from None


def _check_rows(
    source: Source, inventory: Inventory, plan: Plan, loads: list[_Load], strict: bool
) -> list[str]:
    """Raise if the stored rows do not fit. Returns the tables of which the server lacks rows."""
    counted = [load for load in loads if load.rows and load.part.id_range.modulus == 1]
    counts = map_ahead(lambda it: source.count(it.table.name, it.part.id_range), counted, _COUNTS)
    gaps = {
        load.part.schema.name: f"{load.rows - count} of the {load.rows} rows of {load.table.name!r}"
        for load, count in zip(counted, counts, strict=True)
        if load.rows and count < load.rows
    }
    if gaps and strict:
        raise NotFoundError(
            f"the server lacks {shortlist(gaps.values())} that this rank needs; was it streamed "
            "with full_send=False? Pass strict=False to load those that it has. Nothing was "
            "restored"
        )
    checks = [(name, check) for name, check in inventory.restore_checks if name in plan.sources]
    problems = [
        check(np.concatenate([batch.rows for batch in source.rows(plan.sources[name].name)]))
        for name, check in checks
    ]
    if any(problems):
        raise ConflictError(f"{shortlist(filter(None, problems))}. Nothing was restored")
    return list(gaps)


def _write_rows(
    model: nn.Module,
    source: Source,
    inventory: Inventory,
    loads: list[_Load],
    step: int,
    show: bool,
) -> None:
    running, wanted = attachment.attachment_of(model), [load for load in loads if load.rows != 0]
    for prepare in inventory.before_restore:
        prepare()
    for load in loads:
        if isinstance(load.part, DynamicPart):
            load.part.clear(step)
    with Bar(console=Console(stderr=True), disable=not show) as bar:
        total = sum(load.rows or source.expected_rows(load.table.name) for load in wanted)
        task = bar.add_task("Restoring", total=total or None)
        for at, batch in source.read_all([load.read for load in wanted]):
            if len(batch):
                wanted[at].part.write(batch)
            bar.advance(task, len(batch))
    for finish in inventory.after_restore + (running.inventory.after_restore if running else []):
        finish(step)
    for part in running.inventory.tables if running else ():
        if part.schema.name in inventory.restored:  # the server has these, or is sent them again
            before_full_send(part)
