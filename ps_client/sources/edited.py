"""`EditedSource`: a snapshot, with the edits laid over it that were made from outside since."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ps_client.merge import merge, without_deletes
from ps_client.sources.fleet import FleetSource, tables_by_shard
from ps_client.sources.source import ALL_IDS, Source, UnknownChangesError
from ps_client.subscription import join_cursor
from ps_core import wire
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import ConflictError, NotReadyError
from ps_core.schema import Columns
from ps_core.v1 import service_pb2 as rpc


def with_edits(base: FleetSource) -> Source:
    """The snapshot with the imports, copies, writes and drops since, or itself if there are none.

    Raises if an edit cannot be kept exactly. Nothing may write to the model meanwhile.
    """
    assert base.snapshot
    answers = tables_by_shard(base.client, edits_since=base.snapshot)
    live, cursors = FleetSource.of(base.client), {}
    undo = f"to do without that, `ps-inspect rollback {base.snapshot}`"
    dropped = [name for name in base.tables if name not in live.tables]
    tables = {name: table for name, table in base.tables.items() if name not in dropped}
    edited = {name for answer in answers for name in answer.edits}
    for name in edited:
        edits = [answer.edits[name] for answer in answers if name in answer.edits]
        missed = len(edits) < len(answers) and not _was_edited_by_calls(name, answers)
        if missed or any(edit.unfinished for edit in edits):
            raise NotReadyError(
                f"table {name!r} is being changed from outside, or that was cut short; finish it "
                f"or, {undo}"
            )
        if name in tables and not any(edit.whole_table for edit in edits):
            places = [answer.edits.get(name, rpc.Edit()).cursor for answer in answers]
            cursors[name] = join_cursor(places)
        else:
            tables[name] = replace(live.tables[name], loading=False, progress=base.progress)
    if not edited and not dropped:
        return base
    return EditedSource(
        model=base.model,
        address=base.address,
        tables=tables,
        snapshot=base.snapshot,
        info=base.info,
        edited=frozenset(edited | base.edited),
        base=base,
        live=live,
        replaced=frozenset(edited - cursors.keys()),
        cursors=cursors,
    )


def _was_edited_by_calls(table: str, answers: Sequence[rpc.ListTablesResponse]) -> bool:
    """A single call goes only to the shard that has its rows, whereas a `Writer` goes to all."""
    return all(
        each.progress.run.startswith(wire.CALL_RUN) and not answer.edits[table].whole_table
        for answer in answers
        for each in answer.tables
        if each.schema.name == table and table in answer.edits
    )


@dataclass(frozen=True, kw_only=True)
class EditedSource(Source):
    base: FleetSource
    live: FleetSource
    replaced: frozenset[str]
    """These tables are read from the live model alone."""
    cursors: Mapping[str, str]
    """For each table of which only some rows were edited, where the edits began on each shard."""

    def __str__(self) -> str:
        dropped = ", ".join(repr(name) for name in self.base.tables if name not in self.tables)
        return f"{self.base}, with the edits since" + f" (which dropped {dropped})" * bool(dropped)

    def rows(
        self, table: str, scope: IdRange = ALL_IDS, columns: Columns | None = None
    ) -> Iterator[RowBatch]:
        base, live = (replace(each, tables=self.tables) for each in (self.base, self.live))
        if table not in self.cursors:
            return (live if table in self.replaced else base).rows(table, scope, columns)
        merged = merge([base.rows(table, scope, columns), self._edits(live, table, scope, columns)])
        return without_deletes(merged)

    def _edits(
        self, live: FleetSource, table: str, scope: IdRange, columns: Columns | None
    ) -> Iterator[RowBatch]:
        try:
            yield from live.changed_rows(table, self.cursors[table], scope, columns)
        except UnknownChangesError:
            raise ConflictError(
                f"rows of table {table!r} were changed from outside after snapshot "
                f"{self.snapshot!r}, and the shards no longer know which; to do without that, "
                f"`ps-inspect rollback {self.snapshot}`"
            ) from None
