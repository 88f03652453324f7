"""Moving a model to another fleet while it is in use: see `Residence` in service.proto."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ps_client import Client
from ps_client.snapshots.history import history_of
from ps_client.snapshots.models import checked_history
from ps_client.sources import residence
from ps_client.sources.source import Meter
from ps_core.errors import ConflictError, NotReadyError, PSError
from ps_core.v1 import service_pb2 as rpc
from ps_tools.mobility.mirror import Mirror

logger = logging.getLogger(__name__)

_FEW_ROWS = 10_000
"""Sending this many rows hardly lengthens the pause of writes."""
_ROUNDS = 8
_Role = rpc.Residence.Role


@dataclass(frozen=True)
class Moved:
    model: str
    destination: str
    rows: int


class Move:
    """The move of one model. Neither client may follow moves: see `residence.staying`."""

    def __init__(self, source: Client, target: Client, meter: Meter) -> None:
        self._source, self._target = source, target
        self._mirror = Mirror(source, target, meter, _Role.ROLE_ARRIVING)
        self._destination = residence.addresses(target)

    def prepare(self) -> None:
        """Copy the model until few rows are left, or until the remainder stops shrinking."""
        records = _records(self._source)
        if any(record.role == record.ROLE_LEAVING for record in records):
            return  # an earlier attempt has stopped its writes
        if any(record.role != record.ROLE_HOME for record in records):
            raise ConflictError(
                f"model {self._source.model!r} is only a copy at {self._source.address}; mirror "
                "or move it from its source, or name another with --model"
            )
        replicator, last = self._mirror.replicator, None
        for _ in range(_ROUNDS):
            before = replicator.rows_sent
            self._mirror.update()
            with suppress(NotReadyError):  # rows have changed between the reads of their slices
                self._mirror.send_live(rpc.EndCopyRequest())
            sent = replicator.rows_sent - before
            if sent <= _FEW_ROWS or (last is not None and sent > last * 3 // 4):
                return
            last = sent

    def finish(self) -> Moved:
        """Stop the writes, copy the rest, and send the clients over."""
        records = _records(self._source)
        if not any(record.moved for record in records):
            records = self._stop_writes_and_copy(records)
        decided = next((record for record in records if record.moved), records[0])
        moved = rpc.Residence(
            role=_Role.ROLE_LEAVING, destination=decided.destination, move=decided.move, moved=True
        )
        self._record(records, moved)
        self._open(moved.move)
        return Moved(self._source.model, moved.destination, self._mirror.replicator.rows_sent)

    def _stop_writes_and_copy(self, records: Sequence[rpc.Residence]) -> list[rpc.Residence]:
        leaving = rpc.Residence(
            role=_Role.ROLE_LEAVING, destination=self._destination, move=uuid.uuid4().hex
        )
        frozen = [leaving] * len(records)
        try:
            residence.change(self._source, records, frozen)
            self._copy_the_rest(leaving.move)
        except BaseException:
            with suppress(PSError):
                _thaw(self._source, leaving.move)
            raise
        return frozen

    def _copy_the_rest(self, move: str) -> None:
        """Copy until no shard has changed meanwhile, since a shard may still be ending a load."""
        changed = None
        while True:
            shards = residence.describe(self._source, with_state=True)
            if any(shard.residence.move != move for shard in shards):
                raise NotReadyError("a shard has lost the record of this move; run it again")
            before, changed = changed, [shard.changed for shard in shards]
            if changed == before:
                break
            self._mirror.update()
            self._mirror.send_live(
                rpc.EndCopyRequest(
                    serve=True,
                    states=(shard.state for shard in shards),
                    handover=rpc.EndCopyRequest.HANDOVER_WRITERS,
                )
            )
        ours, theirs = history_of(self._source), checked_history(self._target)
        if theirs.lost:
            raise theirs.loss()
        for name, label in ours.labels.items():
            if name not in theirs.labels or theirs.labels[name].snapshot != label.snapshot:
                logger.warning(
                    "label %r of model %r does not point at %r on the new fleet; promote a "
                    "snapshot that every shard has",
                    name,
                    ours.model,
                    label.snapshot,
                )
        records = _records(self._target)
        arrived = rpc.Residence(
            role=_Role.ROLE_ARRIVING,
            move=move,
            source_cursor=records[0].source_cursor,
            orphans=records[0].orphans,
        )
        residence.change(self._target, records, [arrived] * len(records))

    def _record(self, records: Sequence[rpc.Residence], moved: rpc.Residence) -> None:
        """The move is decided once the first shard has this record."""
        residence.change(self._source, records, [moved] * len(records))

    def _open(self, move: str) -> None:
        records = _records(self._target)
        ours = (each.role == each.ROLE_ARRIVING and each.move == move for each in records)
        opened = [
            rpc.Residence() if is_ours else r for r, is_ours in zip(records, ours, strict=True)
        ]
        residence.change(self._target, records, opened)


def cancel(source: Client) -> bool:
    """Undo an interrupted move that has not switched. Returns whether there was such a move."""
    records = _records(source)
    if any(record.moved for record in records):
        return False
    moves = {record.move for record in records if record.role == record.ROLE_LEAVING}
    for move in moves:
        _thaw(source, move)
    return bool(moves)


def _thaw(source: Client, move: str) -> None:
    records = _records(source)
    if not any(record.moved for record in records):
        home = [rpc.Residence() if record.move == move else record for record in records]
        residence.change(source, records, home)


def _records(client: Client) -> list[rpc.Residence]:
    return [shard.residence for shard in residence.describe(client)]
