"""`python -m tests.chaos.soak`: steady work, in which memory, threads and files must stay flat.

One writer and one follower last throughout. Beside them, clients, runs, subscriptions, tables and
snapshots come and go.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from ps_client import Client, events
from tests.support.servers import ServerProcess, wait_until
from tests.support.tables import Mirror, contents, put_once, random_rows

_IDS, _DIM = 300_000, 32


def usage(process):
    return process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()


def visit(address, turn):
    with Client(address, "visitors") as client:
        client.create_table(name := f"t{turn}", dim=4)
        expected = put_once(client, name, range(100), random_rows(100, seed=turn), step=turn)
        assert Mirror().follow(client.subscribe([name]), turn).tables == {name: expected}
        if turn % 10 == 0:
            client.create_snapshot("s")
            assert contents(client, name, snapshot="s") == expected
            client.delete_snapshot("s")
        client.drop_table(name)


def follow(subscription, table):
    for event in subscription:
        if isinstance(event, events.Changes):
            table[event.batch.ids] = event.batch.rows


def soak(server, seconds):
    watched = {"server": psutil.Process(server.process.pid), "client": psutil.Process()}
    samples = {name: [] for name in watched}
    truth, followed = np.zeros((2, _IDS, _DIM), np.float32)
    rng, end, step = np.random.default_rng(0), time.monotonic() + seconds, 0
    with Client(server.address) as client, client.writer() as writer:
        client.create_table("t", _DIM)
        threading.Thread(target=follow, args=(client.subscribe(), followed), daemon=True).start()
        while time.monotonic() < end:
            ids, rows = rng.choice(_IDS, 2000, replace=False), random_rows(2000, _DIM, step)
            writer.put("t", ids, rows, step := step + 1, wait=True)
            truth[ids] = rows
            time.sleep(0.02)
            if step % 20 == 0:
                writer.flush()
                ids = rng.integers(_IDS, size=2000)
                assert np.array_equal(client.get("t", ids).rows, truth[ids])
                visit(server.address, step // 20)
                for name, process in watched.items():
                    samples[name].append(usage(process))
        writer.flush()
        wait_until(lambda: np.array_equal(followed, truth))
    print(
        f"{writer.stats().rows_sent:,} rows in {step:,} steps, and {step // 20} short-lived clients"
    )
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    seconds = parser.parse_args().minutes * 60
    with tempfile.TemporaryDirectory(prefix="ps-soak-") as folder:
        server = ServerProcess(Path(folder, "data"), "--cache-size=32MiB", "--log-size=64MiB")
        try:
            samples = soak(server.start(), seconds)
        finally:
            server.kill()
    flat = True
    for name, series in samples.items():
        quarter = len(series) // 4  # the first is for caches to fill
        for column, what in enumerate(("MiB resident", "threads", "open files")):
            early, late = (
                statistics.median(sample[column] for sample in part)
                for part in (series[quarter : 2 * quarter], series[-quarter:])
            )
            print(f"{name}: {early:.0f} {what} in the second quarter, {late:.0f} in the last")
            flat &= late <= early * 1.1 + 3
    sys.exit(0 if flat else "something grows")


if __name__ == "__main__":
    main()
