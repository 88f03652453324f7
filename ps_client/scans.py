"""Reading ranges of tables in id order, over one stream from each shard."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress

from ps_client.ahead import read_ahead
from ps_client.connection import Connection, Endpoint, retrying, wait_limit
from ps_client.lookup.tables import table_changed
from ps_client.merge import merge
from ps_core import framing
from ps_core.batch import RowBatch
from ps_core.errors import ExhaustedError, MovedError, UnavailableError
from ps_core.v1 import service_pb2 as rpc

_SCANS_PER_CALL = 1024
_MOVES_WITHOUT_PROGRESS = 16


def scan_tables(
    connection: Connection, scans: Sequence[rpc.ScanRequest]
) -> Iterator[tuple[int, RowBatch]]:
    """The rows of each scan in turn, with its position in `scans`. Their arrays may be read-only.

    Each scan needs its `first` and `last`. A shard sends the next table while the caller still
    works on this one. If the model moves, the read goes on at the new fleet where it had stopped.
    """
    position, first = 0, None
    moves = Counter[tuple[int, int | None]]()
    while position < len(scans):
        wanted = _starting_at(scans[position : position + _SCANS_PER_CALL], first)
        try:
            with ExitStack() as stack:
                streams = [
                    stack.enter_context(closing(_ShardScans(shard, wanted, connection.timeout)))
                    for shard in connection.fleet.shards
                ]
                for _ in wanted:
                    for batch in merge(stream.next_scan() for stream in streams):
                        first = int(batch.ids[-1]) + 1
                        yield position, batch
                    position, first = position + 1, None
        except MovedError:
            moves[position, first] += 1
            if moves[position, first] > _MOVES_WITHOUT_PROGRESS:  # the fleets name each other
                raise
            if first is not None and first > scans[position].last:
                position, first = position + 1, None


def _starting_at(scans: Sequence[rpc.ScanRequest], first: int | None) -> list[rpc.ScanRequest]:
    if first is None:
        return list(scans)
    rest = rpc.ScanRequest(selection=scans[0].selection, first=first, last=scans[0].last)
    return [rest, *scans[1:]]


class _ShardScans:
    """One shard's share of some scans. If its stream breaks, another goes on from the same page."""

    def __init__(self, shard: Endpoint, scans: Sequence[rpc.ScanRequest], timeout: float) -> None:
        self._shard, self._scans, self._timeout = shard, scans, timeout
        self._position = 0
        self._first: int | None = None
        """Where the next page starts, unless it is the first of its scan."""
        self._call = ExitStack()
        self._answers: Iterator[bytes] | None = None
        with suppress(UnavailableError):  # which the first page will meet again, and retry
            self._open()

    def next_scan(self) -> Iterator[RowBatch]:
        """Read each of these to its end before asking for another."""
        table = None
        while True:
            page, batch = retrying(self._next_page, self._timeout)
            if table not in (None, page.table.id):
                raise table_changed(page.table.schema.name)
            table = page.table.id
            self._first = page.next if page.HasField("next") else None
            self._position += self._first is None
            if len(batch):
                yield batch
            if self._first is None:
                return

    def close(self) -> None:
        self._answers = None
        self._call.close()

    def _open(self) -> Iterator[bytes]:
        scans = _starting_at(self._scans[self._position :], self._first)
        request = rpc.ScanTablesRequest(model=scans[0].selection.model, scans=scans)
        answers = self._call.enter_context(self._shard.stream("ScanTables", request))
        self._answers = read_ahead(answers, wait_limit(self._timeout))
        return self._answers

    def _next_page(self, _: float) -> tuple[rpc.ScanResponse, RowBatch]:
        page = rpc.ScanResponse()
        try:
            answer = next(self._answers or self._open(), None)
        except TimeoutError:
            answer = None
        except (UnavailableError, ExhaustedError) as error:  # as at its limit of scans
            self.close()
            raise UnavailableError(str(error)) from None
        if answer is None:
            self.close()
            raise UnavailableError(
                f"{self._shard.name} sent no rows within {self._timeout:g} s; check its disk and "
                "its log, or raise the timeout"
            )
        return page, framing.parse_with_rows(answer, page)
