"""Turning a writer's unfinished work for one fleet into work for the fleet that its model moved to.

The new fleet has every batch that the old one stored. So rows that were handed over and not
acknowledged go again, in their order, and tracked tables are repaired by digests.
"""

from collections.abc import Iterator, Sequence

from ps_client.writer.link import Link
from ps_client.writer.shard_queue import ShardQueue
from ps_client.writer.state import WriterState
from ps_client.writer.tables import HeldTable, Lane
from ps_core import wire
from ps_core.arrays import NO_IDS
from ps_core.batch import RowBatch
from ps_core.errors import DataLostError, NotReadyError
from ps_core.placement import Placement
from ps_core.v1 import service_pb2 as rpc


def relocate(state: WriterState, links: Sequence[Link], placement: Placement) -> None:
    """Replace the writer's queues. It needs the lock, and the old links must have ended."""
    old, declined = state.queues, None
    for queue in old:
        queue.drop_cut(NotReadyError("the model moved to another fleet just then"))
        declined = declined or queue.declined
    state.placement = placement
    state.queues = [ShardQueue(placement, shard) for shard in range(len(placement))]
    state.revision += 1
    for table in state.tables.values():
        _claim_again(state, table, links)
    for link in links:
        for lane, batch in _unacknowledged(state, link):
            state.make_room(batch.nbytes)
            refused = lane.refused
            state.add_rows(lane, batch, NO_IDS)
            lane.refused = refused  # these rows are no newer than the refusals
        link.queue.abandon()
    for queue in state.queues:
        queue.declined = declined
        queue.touch()


def _claim_again(state: WriterState, table: HeldTable, links: Sequence[Link]) -> None:
    for queue in state.queues:
        queue.to_claim[table] = None
    for lane in table.sources:
        state.repair(lane, None)
    if table.sources or not (table.replacing or any(_has_yet_to_end(table, k) for k in links)):
        return
    if table.granted:  # only the old shards could tell the rows that were sent from the others
        raise DataLostError(
            f"the model moved to another fleet while table {table.schema.name!r} was being "
            "replaced; replace it again with a new writer"
        )
    for queue in state.queues:
        queue.load(table, at_once=True)
    if not table.replacing:
        state.end_load(table)


def _has_yet_to_end(table: HeldTable, link: Link) -> bool:
    queue, name = link.queue, table.schema.name
    in_flight = (change for change in _in_flight(link, ending=True) if change.ends_load)
    return (
        table in queue.to_end
        or any(table in each.ending for each in queue.rounds)
        or any(change.table == name for change in in_flight)
    )


def _in_flight(link: Link, *, ending: bool = False) -> Iterator[rpc.Change]:
    for outgoing in link.in_flight:
        if outgoing.ends_load or not ending:
            yield from rpc.WriteRequest.FromString(outgoing.request()).batch.changes


def _unacknowledged(state: WriterState, link: Link) -> Iterator[tuple[Lane, RowBatch]]:
    """The handed-over rows that the shard may lack, oldest first. Some may have been sent."""
    for change in _in_flight(link):
        if not (table := state.tables[change.table]).sources and change.HasField("rows"):
            batch = wire.decode_rows(change.rows)
            yield table.lane_for(batch.columns), batch
    queue = link.queue
    for backlog in (*(each.backlog for each in queue.rounds), queue.backlog):
        for lane in backlog.row_lanes:
            for batch in backlog.newest_rows(lane, lane.rows_per_piece):
                yield lane, queue.own_rows(batch)
