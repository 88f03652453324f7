"""Runs and their writers: who may write a table, who waits, and who is fenced for good."""

import logging

from ps_core import key_tables, limits, names, wire
from ps_core.errors import FencedError, InvalidInputError, NotFoundError, TableBusyError
from ps_core.v1 import service_pb2 as rpc
from ps_server.state import epochs, history, losses, outside_edits, tables
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import Run, StoredTable, edited
from ps_server.state.leases import Leases
from ps_server.v1 import store_pb2 as pb

logger = logging.getLogger(__name__)


def dropped_error(name: str) -> NotFoundError:
    return NotFoundError(
        f"table {name!r} was dropped while this writer held it; start a new writer"
    )


def check_unfenced(run: Run | None) -> None:
    if run and run.entry.fenced:
        raise FencedError(f"run {run.entry.name!r} is fenced: {run.entry.fenced}; start a new run")


def admitted_writer(catalog: Catalog, writer_id: str) -> pb.Writer:
    """The entry of a writer that may still write, or repeat what it wrote."""
    writer = catalog.writers.get(writer_id)
    if writer:
        catalog.model(writer.model).check_writable()
        check_unfenced(catalog.run(writer.model, writer.run))
    if writer is None or (writer.retired and not writer.closed):
        raise FencedError("this writer's lease ran out and it was replaced; start a new run")
    return writer


def has_lost_batches(catalog: Catalog, hello: rpc.Hello) -> bool:
    """Whether batches that were acknowledged to this writer may be missing from this history."""
    check_unfenced(catalog.run(hello.model, hello.run))
    known = catalog.writers.get(hello.writer)
    if known and hello.acknowledged and losses.must_refill(catalog, known):
        return True
    return (known.sequence if known else 0) < hello.acknowledged


def fence(commit: Commit, run: Run, reason: str) -> None:
    if not run.entry.fenced:
        commit.stored.runs.append(edited(run.entry, fenced=reason))
        if not run.closed:
            logger.warning("fencing run %r of %r: %s", run.entry.name, run.entry.model, reason)


def join(catalog: Catalog, leases: Leases, hello: rpc.Hello) -> Commit:
    """Admit a writer and grant all its claims, or raise."""
    names.check_name(hello.run, "run")
    catalog.model(hello.model).check_not_rolling_back()
    known = catalog.writers.get(names.check_name(hello.writer, "writer"))
    if known and (known.model, known.run) != (hello.model, hello.run):
        raise InvalidInputError(f"writer {known.id!r} is in run {known.run!r}; use a new id")
    if known and admitted_writer(catalog, known.id).closed:
        return Commit()  # it is repeating its last batch
    if len({claim.schema.name for claim in hello.claims}) < len(hello.claims):
        raise InvalidInputError("a Hello claims one table twice")
    commit = _Joining(catalog, leases, hello).plan()
    entry = edited(
        known or pb.Writer(id=hello.writer, model=hello.model, run=hello.run, rank=hello.rank)
    )
    entry.flushed &= not commit.stored.claims
    entry.reset = False
    if not known or (not hello.acknowledged and catalog.model(hello.model).lost):
        entry.joined = catalog.position + 1
    if entry != known:
        commit.stored.writers.append(entry)
    return commit


class _Joining:
    """What one Hello does to its run, its tables, and the runs that had them."""

    def __init__(self, catalog: Catalog, leases: Leases, hello: rpc.Hello) -> None:
        self._catalog = catalog
        self._leases = leases
        self._hello = hello
        self._model = catalog.model(hello.model)
        self._commit = Commit()
        self._taken: dict[str, StoredTable] = {}
        """By the run whose progress it had, a table that changes hands."""
        self._run = self._run_entry()
        self._only_keys = all(key_tables.holds_keys(claim.schema.name) for claim in hello.claims)
        """Setting keys takes nothing over, and leaves a model that was rolled back locked."""

    def plan(self) -> Commit:
        hello, model, run, commit = self._hello, self._model, self._run, self._commit
        entry = edited(model.entry)
        if model.entry.locked and not self._only_keys:
            from_before = run.epoch < model.entry.epoch and any(c.held for c in hello.claims)
            if not hello.takeover or from_before:
                raise FencedError(
                    f"model {hello.model!r} was rolled back; to write to it again, start a new run "
                    "with takeover=True or PS_TAKEOVER=1"
                )
            entry.locked = False
        for claim in hello.claims:
            self._claim(claim)
        for table in self._taken.values():
            if table.entry.run:
                reason = f"run {run.name!r} took over table {table.name!r}"
                fence(commit, model.runs[table.entry.run], reason)
        if hello.whole_model and self._taken:
            self._mark_leftovers()
        entry.trained |= outside_edits.is_trainer(hello)
        history.begin(entry, run, hello, takes_tables=history.takes_tables(model, hello))
        if entry != model.entry:
            commit.stored.models.append(entry)
        if run.name not in model.runs or run != model.runs[run.name].entry:
            commit.stored.runs.append(run)
        return commit

    def _run_entry(self) -> pb.Run:
        hello = self._hello
        world_size = hello.world_size or 1
        if not hello.rank < world_size <= limits.WORLD_SIZE:
            raise InvalidInputError(
                f"rank {hello.rank} must be below world_size {world_size}, and that at most "
                f"{limits.WORLD_SIZE}"
            )
        epochs.check(hello.epoch)
        run = self._model.runs.get(hello.run)
        if run is None:
            epoch = hello.epoch or self._catalog.next_epoch()
            return pb.Run(model=hello.model, name=hello.run, epoch=epoch, world_size=world_size)
        if run.entry.world_size != world_size:
            raise InvalidInputError(
                f"run {hello.run!r} has {run.entry.world_size} ranks, not {world_size}; "
                "give each launch a run id of its own"
            )
        entry = edited(run.entry, ended=0)
        if any(claim.held for claim in hello.claims):
            # Adopt the epoch from the shard that first granted the claim.
            entry.epoch = max(entry.epoch, hello.epoch)
        return entry

    def _claim(self, wanted: rpc.Claim) -> None:
        catalog, run, stored = self._catalog, self._run, self._commit.stored
        schema = wire.decode_schema(wanted.schema)
        table = self._model.tables.get(schema.name)
        claim = catalog.claims_of(self._hello.writer).get(schema.name)
        if claim and (table is None or table.id != claim.table):
            raise dropped_error(schema.name)
        if table is None:
            entry = tables.new_table(catalog, run.model, schema, len(stored.tables))
        else:
            if table.entry.run != run.name:
                self._contest(table, wanted.held)
                self._taken[self._model.progress(table).run] = table
            tables.check_same_rows(table, schema)
            declared = schema if wanted.declare else table.schema
            entry = tables.redeclared(catalog, table, declared)
        if claim is None or wanted.load > claim.load:
            outside_edits.note(catalog, self._model, self._hello, wanted, table, entry)
        if entry.run != run.name:
            entry.run, entry.epoch, entry.leftover = run.name, run.epoch, False
            entry.first_stamp, entry.stale = entry.last_stamp + 1, entry.written
            entry.repairing = entry.loading  # an earlier run's load is not ours to end
            entry.full = outside_edits.is_trainer(self._hello) and schema.num_rows is not None
        if claim is None or wanted.load > claim.load:
            entry.full &= wanted.load > 0 and wanted.has_every_row
            stored.claims.append(self._granted(entry, claim, wanted))
        if table is None or entry != table.entry:
            stored.tables.append(entry)

    def _granted(self, table: pb.Table, earlier: pb.Claim | None, wanted: rpc.Claim) -> pb.Claim:
        """A new claim, or a new load of an earlier one. The table's entry is changed to suit."""
        loads = wanted.load > 0
        claim = pb.Claim(
            writer=self._hello.writer,
            name=table.schema.name,
            table=table.id,
            load=wanted.load,
            loading=loads,
            began=self._catalog.position + 1 if loads else 0,
            repair=loads and wanted.repair,
        )
        if loads:
            table.repairing = claim.repair and (table.repairing or not table.loading)
            table.loading = True
        if claim.repair:
            sent_whole = earlier and earlier.load and (earlier.repair or not earlier.loading)
            claim.partial = not sent_whole or bool(earlier and earlier.partial)
        if claim.repair and earlier:
            claim.stamp = earlier.stamp
        else:
            table.last_stamp += 1
            table.stale |= earlier is not None
            claim.stamp = table.last_stamp
        return claim

    def _contest(self, table: StoredTable, held: bool) -> None:
        """Raise unless the run may take the table. Its epoch is then above the table's."""
        run, rival = self._run, self._model.runs.get(table.entry.run)
        epoch = max(table.entry.epoch, rival.entry.epoch if rival else 0)
        later = (run.epoch, run.name) > (epoch, table.entry.run)
        if held and not later:
            raise FencedError(
                f"run {run.name!r} is fenced: the later run {self._model.progress(table).run!r} "
                f"has table {table.name!r}"
            )
        ours, theirs = (run.model, run.name), (run.model, table.entry.run)
        takes_over = self._hello.takeover and not self._only_keys
        forced = later and (takes_over or self._leases.waits_for(theirs, ours))
        if not held and not forced and self._leases.holds(rival):
            self._leases.note_wait(ours, theirs)
            raise TableBusyError(
                f"table {table.name!r} belongs to run {table.entry.run!r} until that closes or is "
                f"silent for {self._leases.seconds:g} s; force it with takeover=True or "
                "PS_TAKEOVER=1"
            )
        if not later:
            run.epoch = self._catalog.next_epoch()

    def _mark_leftovers(self) -> None:
        """Mark the replaced runs' unclaimed tables. Another rank's claim clears the mark again."""
        claimed = {claim.schema.name for claim in self._hello.claims}
        predecessors = self._taken.keys() - {""}
        self._commit.stored.tables.extend(
            edited(table.entry, leftover=True)
            for table in self._model.model_tables()
            if table.name not in claimed
            and not table.entry.leftover
            and self._model.progress(table).run in predecessors
        )
