"""`Origin`: where a model's rows came from, which decides how a stream begins."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ps_client import Client, SnapshotInfo, Writer
from ps_client.snapshots.operations import check_preservable
from ps_core.errors import PSError, UnavailableError
from ps_core.schema import TableSchema
from ps_core.v1 import service_pb2 as rpc
from trainer_hooks.base.part import TRAINER_STATE, Part, before_full_send
from trainer_hooks.stream.verify import same_shape

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    step: int = 0
    tables: Mapping[str, TableSchema] = field(default_factory=dict)
    """The server's tables, if the model was restored from the same model that it streams to."""
    since: str | Sequence[bytes] | None = None
    """The snapshot, or each shard's cursor, that the model equals. The shards know what differs."""
    run_prefix: str = ""
    continues: bool = False
    """All of the model was restored from the one that it streams to, so the lineage goes on."""
    base: SnapshotInfo | None = None
    """The snapshot from which the model was restored, or None for the live model."""
    order: int = 0
    """If `base` was read from a backup, the order that the history had reached there."""
    preserve: bool = True
    """The shards keep a snapshot of the live model before this run changes it."""
    keeps_edits: bool = False
    """The model holds what was imported, copied or deleted from outside since `base`."""

    def message(self, *, full_send: bool) -> rpc.Origin:
        """For the shards. A run without a full send only adds to the lineage that is there."""
        origin = rpc.Origin(preserve=self.preserve, keeps_edits=self.keeps_edits)
        if self.continues and self.base:
            origin.snapshot.token, origin.snapshot.lineage = self.base.id, self.base.lineage
            origin.snapshot.order = self.order
        elif full_send and not self.continues:
            origin.afresh = True
        return origin

    def look_ahead(self, client: Client, run: str, names: Collection[str]) -> None:
        """Raise `UnavailableError` if the run must not claim these tables yet."""
        try:
            if self.preserve:
                check_preservable(client)
        except UnavailableError:
            raise
        except PSError:  # the writer meets the same failure, and reports it
            return
        if names and not self.tables:
            _warn_of_overwriting(client, run, names)

    def begin(self, writer: Writer, part: Part, *, full_send: bool, reloaded: bool) -> None:
        """Have the writer track a part. `reloaded`: it has been overwritten since `attach`."""
        mine, stored = part.schema, self.tables.get(part.schema.name)
        send = full_send or reloaded
        repair = bool(send and stored and same_shape(mine, stored) and mine.state == stored.state)
        as_restored = repair and not reloaded and mine.name != TRAINER_STATE
        since = self.since if as_restored else None
        if send and since is None:
            before_full_send(part)
        writer.track(part, full_send=send, repair=repair, since=since)


def _warn_of_overwriting(client: Client, run: str, names: Collection[str]) -> None:
    """For a run that was not restored from the model to which it is about to write."""
    try:
        tables = client.tables()
    except PSError:  # the writer meets the same failure, and reports it
        return
    others = [t for t in tables if t.name in names and t.progress.run != run and t.progress.step]
    if others:
        _log.warning(
            "this run is about to overwrite %d tables of model %r, such as %r, which run %s had "
            "brought to step %d. The snapshot %r keeps that for a while; to go on from it use "
            "resume() or restore(), and to keep both models give another model_name",
            len(others),
            client.model,
            others[0].name,
            others[0].progress.run,
            others[0].progress.step,
            f"before-{run[:64]}",
        )
