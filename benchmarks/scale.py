"""One server with the default cache, filled to 50 M rows that are all distinct and scattered."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import stores
from benchmarks.report import Figure
from benchmarks.workload import DIM, TABLES, Writes, scattered

_SMALL, _LARGE = 5_000_000, 50_000_000
_GIB = 1 << 30


def _writes(start: int, stop: int) -> Writes:
    pieces = np.array_split(scattered(start, stop), (stop - start) // 2048)
    return Writes([(number % len(TABLES), ids) for number, ids in enumerate(pieces)])


def _peak_resident(pid: int) -> int:
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return int(status["VmHWM"].split()[0]) * 1024


def fifty_million(repeats: int) -> Iterator[Figure]:
    resident, rates, restarts, samples = [], [], {}, []
    with stores.ours() as store:
        server = store.server
        for start in range(0, _LARGE, _SMALL):
            writes = _writes(start, start + _SMALL)
            started = time.perf_counter()
            rates.append(store.write(writes) / (time.perf_counter() - started) / 1000)
            samples += writes.sample
            resident.append(_peak_resident(server.process.pid))
            for _ in range(repeats if start + _SMALL in (_SMALL, _LARGE) else 0):
                server.kill()
                started = time.perf_counter()
                server.start()
                restarts.setdefault(start + _SMALL, []).append(time.perf_counter() - started)
        store.write_back()
        store.settle()
        for table, ids, rows in samples:
            assert np.array_equal(store.read(table, ids), rows)
        resident.append(_peak_resident(server.process.pid))
        size = sum(path.stat().st_size for path in server.data_dir.glob("rows/*/*"))

    overall = len(rates) / sum(1 / rate for rate in rates)
    values = _LARGE * 4 * DIM / _GIB
    yield Figure("50 M rows: peak resident", "GiB", [max(resident) / _GIB], "2 GiB", [2], at_most=1)
    yield Figure("50 M rows: disk", "GiB", [size / _GIB], "values", [values], at_most=1.5)
    yield Figure(
        "50 M rows: ingest", "k rows/s", [overall], "the first 5 M", rates[:1], at_least=0.75
    )
    yield Figure(
        "50 M rows: ingest of the last 5 M",
        "k rows/s",
        rates[-1:],
        "the first",
        rates[:1],
        at_least=0.5,
    )
    yield Figure(
        "50 M rows: restart", "s", restarts[_LARGE], "at 5 M", restarts[_SMALL], at_most=1.5
    )
