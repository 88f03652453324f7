"""Runs and their writers: who may write a table, who waits, and who is fenced for good."""

import logging
import time
from collections import defaultdict

from ps_core import limits, names, wire
from ps_core.errors import (
    FencedError,
    InvalidInputError,
    NotFoundError,
    TableBusyError,
)
from ps_core.v1 import service_pb2
from ps_server.engine.committer import Store
from ps_server.state import tables
from ps_server.state.catalog import RunKey, StoredTable, edited
from ps_server.state.commit import Commit
from ps_server.v1 import store_pb2 as pb

logger = logging.getLogger(__name__)

# How many ended runs and writers are remembered by name. Older ones are refused by their epochs.
_ENDED_RUNS = 1024
_ENDED_WRITERS = 4096
_MAX_EPOCH = 2**63


def dropped_error(name: str) -> NotFoundError:
    return NotFoundError(
        f"table {name!r} was dropped while this writer held it; start a new writer"
    )


class Runs:
    """Every method but `touch` and `idle_seconds` needs the store's `writing` lock."""

    def __init__(self, store: Store, lease_seconds: float) -> None:
        self._store = store
        self._catalog = store.catalog
        self._lease_seconds = lease_seconds
        self._started = time.monotonic()
        # Times are not stored, so every lease is counted afresh when the server starts.
        self._last_contact: dict[str, float] = {}
        self._joined: dict[str, float] = {}

    def touch(self, writer: str) -> None:
        if writer in self._catalog.writers:
            self._last_contact[writer] = time.monotonic()

    def idle_seconds(self, writer: str) -> float:
        return time.monotonic() - self._last_contact.get(writer, self._started)

    def next_epoch(self) -> int:
        return max(time.time_ns() // 1000, self._catalog.highest_epoch() + 1)

    def check_unfenced(self, key: RunKey) -> None:
        run = self._catalog.runs.get(key)
        if run and run.fenced:
            raise FencedError(f"run {run.name!r} is fenced: {run.fenced}; start a new run")

    def admitted(self, writer_id: str) -> pb.Writer:
        """The entry of a writer that may still write, or repeat what it wrote."""
        writer = self._catalog.writers.get(writer_id)
        if writer is None or (writer.retired and not writer.closed):
            if writer:
                self.check_unfenced((writer.model, writer.run))
            raise FencedError("this writer's lease ran out and it was replaced; start a new run")
        self.check_unfenced((writer.model, writer.run))
        return writer

    def join(self, hello: service_pb2.Hello) -> list[int]:
        """Admit a writer and grant all its claims, or raise. Returns the tables of its run that
        this may have brought to the end of a load."""
        key = (hello.model, names.check_name(hello.run, "run"))
        self._catalog.check_whole(hello.model)
        known = self._catalog.writers.get(names.check_name(hello.writer, "writer"))
        if known and (known.model, known.run) != key:
            raise InvalidInputError(f"writer {known.id!r} is in run {known.run!r}; use a new id")
        if known and self.admitted(known.id).closed:
            return []  # it is repeating its last batch

        commit = Commit()
        run = self._run_for(hello)
        model = self._catalog.model(hello.model)
        if model.locked and hello.claims:
            if not hello.takeover or any(c.held and run.epoch < model.epoch for c in hello.claims):
                raise FencedError(
                    f"model {model.name!r} was rolled back; to write to it again, start a new run "
                    "with takeover=True or PS_TAKEOVER=1"
                )
            commit.stored.models.append(edited(model, locked=False))
        if len({claim.schema.name for claim in hello.claims}) < len(hello.claims):
            raise InvalidInputError("a Hello claims one table twice")
        losers: dict[RunKey, str] = {}
        for claim in hello.claims:
            self._claim(commit, run, hello, claim, losers)
        for loser, name in losers.items():
            self.fence(commit, loser, f"run {run.name!r} took over table {name!r}")
        if run != self._catalog.runs.get(key):
            commit.stored.runs.append(run)
        if not known:
            commit.stored.writers.add(id=hello.writer, model=key[0], run=key[1], rank=hello.rank)
        elif commit.stored.claims:
            commit.stored.writers.append(edited(known, flushed=False))
        if commit.stored.ByteSize():
            self._store.commit(commit)
        self.touch(hello.writer)
        if not known:
            self._joined[hello.writer] = time.monotonic()
            self._retire(self._replaced(key))
            logger.info("rank %d of run %r joined model %r", hello.rank, run.name, run.model)
        return [t.id for t in self._catalog.tables_of(key[0]).values() if t.entry.loading]

    def _run_for(self, hello: service_pb2.Hello) -> pb.Run:
        world_size = hello.world_size or 1
        if not hello.rank < world_size <= limits.WORLD_SIZE:
            raise InvalidInputError(
                f"rank {hello.rank} must be below world_size {world_size}, and that at most "
                f"{limits.WORLD_SIZE}"
            )
        if hello.epoch >= _MAX_EPOCH:
            raise InvalidInputError("an epoch is a time in microseconds, and below 2^63")
        run = self._catalog.runs.get((hello.model, hello.run))
        if run is None:
            epoch = hello.epoch or self.next_epoch()
            return pb.Run(model=hello.model, name=hello.run, epoch=epoch, world_size=world_size)
        if run.world_size != world_size:
            raise InvalidInputError(
                f"run {run.name!r} has {run.world_size} ranks, not {world_size}; "
                "give each launch a run id of its own"
            )
        return edited(run)

    def _claim(
        self,
        commit: Commit,
        run: pb.Run,
        hello: service_pb2.Hello,
        wanted: service_pb2.Claim,
        losers: dict[RunKey, str],
    ) -> None:
        schema = wire.decode_schema(wanted.schema)
        table = self._catalog.tables_of(run.model).get(schema.name)
        claim = self._catalog.claims_of(hello.writer).get(schema.name)
        if claim and (table is None or table.id != claim.table):
            raise dropped_error(schema.name)
        if table is None:
            entry = tables.new_table(self._store, run.model, schema, len(commit.stored.tables))
        else:
            if table.entry.run != run.name:
                self._contest(run, table, wanted.held, hello.takeover)
                if table.entry.run:
                    losers[table.owner] = table.name
            tables.check_same_rows(table, schema)
            entry = tables.redeclared(table, schema) if wanted.declare else edited(table.entry)
        if entry.run != run.name:
            entry.run, entry.epoch = run.name, run.epoch
            entry.first_stamp, entry.stale = entry.last_stamp + 1, entry.written
        if claim is None or wanted.load > claim.load:
            entry.last_stamp += 1
            entry.stale |= claim is not None
            entry.loading |= wanted.load > 0
            commit.stored.claims.add(
                writer=hello.writer,
                name=schema.name,
                table=entry.id,
                stamp=entry.last_stamp,
                load=wanted.load,
                loading=wanted.load > 0,
            )
        if table is None or entry != table.entry:
            commit.stored.tables.append(entry)

    def _contest(self, run: pb.Run, table: StoredTable, held: bool, takeover: bool) -> None:
        """Raise unless `run` may take the table. Its epoch is then above the table's."""
        rival = table.entry.run
        later = (run.epoch, run.name) > (table.entry.epoch, rival)
        if held and not later:
            raise FencedError(
                f"run {run.name!r} is fenced: the later run {rival!r} has table {table.name!r}"
            )
        if not held and not (takeover and later) and self._holds_lease(table.owner):
            raise TableBusyError(
                f"table {table.name!r} belongs to run {rival!r} until that closes or is silent for "
                f"{self._lease_seconds:g} s; force it with takeover=True or PS_TAKEOVER=1"
            )
        if not later:
            run.epoch = self.next_epoch()

    def _is_live(self, writer: pb.Writer) -> bool:
        return not writer.closed and self.idle_seconds(writer.id) < self._lease_seconds

    def _holds_lease(self, key: RunKey) -> bool:
        run = self._catalog.runs.get(key)
        return bool(run and not run.fenced and any(map(self._is_live, self._catalog.members(key))))

    def fence(self, commit: Commit, key: RunKey, reason: str) -> None:
        run = self._catalog.runs[key]
        if not run.fenced:
            commit.stored.runs.append(edited(run, fenced=reason))
            if not all(writer.closed for writer in self._catalog.members(key)):
                logger.warning("fencing run %r of model %r: %s", run.name, run.model, reason)

    def _replaced(self, key: RunKey) -> list[pb.Writer]:
        """Writers that have gone, and after whose last contact another joined with their rank."""
        newest: dict[int, float] = defaultdict(float)
        members = self._catalog.members(key)
        for writer in members:
            newest[writer.rank] = max(newest[writer.rank], self._joined.get(writer.id, 0))
        return [
            writer
            for writer in members
            if not self._is_live(writer)
            and self._last_contact.get(writer.id, self._started) < newest[writer.rank]
            and self._joined.get(writer.id, 0) < newest[writer.rank]
        ]

    def _retire(self, writers: list[pb.Writer]) -> None:
        commit = Commit()
        orphaned = set()
        for writer in writers:
            commit.stored.writers.append(edited(writer, retired=True))
            for claim in self._catalog.claims_of(writer.id).values():
                commit.removed.claims.append(claim)
                table = self._catalog.tables.get(claim.table)
                if table and table.entry.run == writer.run and not table.entry.stale:
                    orphaned.add(table)
        commit.stored.tables.extend(edited(table.entry, stale=True) for table in orphaned)
        if writers:
            self._store.commit(commit)

    def tidy(self) -> None:
        """Keep the catalog bounded, by retiring and then forgetting what can matter no more."""
        catalog = self._catalog
        owners = {table.owner for table in catalog.tables.values()}
        gone: list[pb.Writer] = []
        ended = []
        for key, run in catalog.runs.items():
            members = catalog.members(key)
            if key not in owners and (run.fenced or all(writer.closed for writer in members)):
                gone += members
                ended.append(run)
            else:
                gone += self._replaced(key)
        self._retire(gone)
        retired = [writer for writer in catalog.writers.values() if writer.retired]
        forgotten = pb.Entries(runs=ended[:-_ENDED_RUNS], writers=retired[:-_ENDED_WRITERS])
        if forgotten.ByteSize():
            self._store.commit(Commit(removed=forgotten))
        for writer in forgotten.writers:
            self._last_contact.pop(writer.id, None)
            self._joined.pop(writer.id, None)
