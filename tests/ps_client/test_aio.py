"""`aio.Client`. test_lookup_streams.py has what it shares with the blocking client."""

import asyncio
import inspect

import numpy as np
import pytest

from ps_client import Client, aio, errors
from ps_core.v1 import service_pb2 as rpc
from tests.ps_client import test_lookups
from tests.ps_client.test_lookup_streams import IDS, ROWS, OnLoop, fill
from tests.support.proxy import Proxy
from tests.support.raw import raw_stub


@pytest.mark.parametrize("name", ["__init__", "get", "get_many", "pool"])
def test_the_signatures_are_the_blocking_clients(name):
    assert inspect.signature(getattr(aio.Client, name)) == inspect.signature(getattr(Client, name))


def test_rows_and_sums_are_right_live_and_by_label(any_client):
    rng, old = np.random.default_rng(0), test_lookups.fill(any_client)
    any_client.promote(any_client.create_snapshot("old").name)
    new = test_lookups.fill(any_client, seed=1)
    with OnLoop(any_client.address, any_client.model) as reader:
        for encoding in test_lookups.ENCODINGS:
            test_lookups.check_rows(reader, new, encoding, rng, step=2)
            test_lookups.check_rows(reader, old, encoding, rng, label="production")
        for mode in ["sum", "mean", "weights"]:
            test_lookups.check_bags(reader, old, mode, rng, snapshot="old")


def test_keys_and_columns_are_read(client):
    fill(client)
    client.set_keys("t", [4, 5], ["four", "five"])
    client.create_snapshot("named")
    with OnLoop(client.address, client.model) as reader:
        assert np.array_equal(reader.get("t", keys=["five"], label="latest").rows, ROWS[[5]])
        assert reader.get_many(keys={"t": ["six", "four"]})["t"].found.tolist() == [False, True]
        assert np.array_equal(reader.get("t", IDS, columns=(1, 2)).rows, ROWS[:, 1:])


def test_a_label_on_which_the_shards_disagree_gives_one_snapshot(shared_fleet, model_name):
    with Client(shared_fleet[0].address, model_name) as client:
        fill(client)
        client.promote(client.create_snapshot("old").name)
        client.create_snapshot("new")
    with raw_stub(shared_fleet[0].address) as stub:
        stub.Promote(rpc.PromoteRequest(model=model_name, label="production", snapshot="new"))
    with OnLoop(client.address, model_name) as reader:
        assert reader.get("t", IDS, label="production").snapshot == "new"


def test_tasks_that_are_cancelled_at_any_point_disturb_no_others(any_client, caplog):
    fill(any_client)

    async def read(reader, n):
        lookup = asyncio.create_task(reader.get("t", IDS[n % 50 :]))
        if n % 2:
            for _ in range(n % 23):
                await asyncio.sleep(0)
            if lookup.cancel():
                with pytest.raises(asyncio.CancelledError):
                    await lookup
                return
        assert np.array_equal((await lookup).rows, ROWS[n % 50 :])

    async def main():
        async with aio.Client(any_client.address, any_client.model) as reader:
            for start in range(0, 96, 12):
                await asyncio.gather(*(read(reader, n) for n in range(start, start + 12)))

    asyncio.run(main())
    # gRPC has one poller for the process, which logs late events of earlier tests' closed loops.
    for record in caplog.records:
        assert "PollerCompletionQueue" in record.getMessage()
        assert str(record.exc_info[1]) == "Event loop is closed"


def test_a_cancelled_lookup_does_not_wait_for_its_shard(client, shared_server):
    fill(client)

    async def main(proxy):
        async with aio.Client(proxy.address, client.model, timeout=600) as reader:
            await reader.get("t", IDS)
            proxy.stall()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(reader.get("t", IDS[:5]), 0.05)
            proxy.resume()
            return await reader.get("t", IDS[5:10])

    with Proxy(shared_server.port) as proxy:
        assert np.array_equal(asyncio.run(main(proxy)).rows, ROWS[5:10])


def test_a_client_outlives_its_event_loop(client):
    fill(client)
    reader = aio.Client(client.address, client.model)
    for _ in range(2):
        assert np.array_equal(asyncio.run(reader.get("t", IDS)).rows, ROWS)
    asyncio.run(reader.close())


def test_a_second_event_loop_at_once_is_refused(client):
    fill(client)
    with OnLoop(client.address, client.model) as reader:
        reader.get("t", IDS)
        with pytest.raises(errors.InvalidInputError, match="a client for each loop"):
            asyncio.run(reader._client.get("t", IDS))
