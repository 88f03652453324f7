"""Release 0.1.0 itself against today's code: upgrades go in any order, and lose nothing."""

import re
from pathlib import Path

import numpy as np
import pytest

from ps_client import Client, errors, events
from tests.support.released import TODAY, run_python
from tests.support.servers import free_port, make_fleet, start_all
from tests.support.tables import Mirror, as_dict, contents, put_once, random_rows

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("program_0_1_0.py")


@pytest.fixture
def versions(released):
    return {"released": released, "today": TODAY}


@pytest.fixture
def start_versions(tmp_path, started, versions):
    """Starts a fleet with a shard of each version named."""

    def start(names, *flags):
        shards = make_fleet(tmp_path, [1] * len(names), *flags)
        started.extend(shards)
        for shard, name in zip(shards, names, strict=True):
            shard.source = versions[name]
        return start_all(shards)

    return start


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "user").mkdir()
    return tmp_path / "user"


def upgrade(shard):
    shard.source = TODAY
    shard.start()


@pytest.mark.parametrize(
    ("client", "servers"),
    [("today", "released,released"), ("today", "released,today")],
)
def test_a_released_program_works_in_any_order_of_upgrades(
    versions, start_versions, folder, client, servers
):
    address = start_versions(servers.split(","))[0].address
    said = run_python(versions[client], PROGRAM, cwd=folder, PS_ADDRESS=address)
    assert said == "all as expected\n"


@pytest.mark.torchrec
@pytest.mark.parametrize(
    ("page", "client", "server"),
    [
        ("torchrec", "today", "today"),
        ("dynamic-tables", "today", "today"),
        ("serving", "today", "released"),
        ("torchrec", "today", "released"),
    ],
)
def test_the_released_manuals_samples_run(versions, start_versions, folder, page, client, server):
    text = (versions["released"] / "docs" / f"{page}.md").read_text()
    samples = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert any("assert" in sample for sample in samples)  # they check their own results
    (folder / "page.py").write_text("\n".join(samples))
    (shard,) = start_versions([server])
    run_python(versions[client], "page.py", cwd=folder, PS_ADDRESS=shard.address)


@pytest.mark.torchrec
def test_the_released_example_trains_with_todays_packages(released, client, folder):
    rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": str(free_port())}
    said = run_python(
        TODAY,
        *(released / "examples" / "dlrm_train.py", "--steps=3"),
        cwd=folder,
        PYTHONSAFEPATH="",  # the example imports its neighbour
        PS_ADDRESS=client.address,
        PS_MODEL=client.model,
        MASTER_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        **rank,
    )
    assert "the server equals the trainer" in said
    assert (client.progress().step, client.progress().settled) == (3, True)


def churn(writer, truth, steps):
    """Each step sets some rows and deletes others."""
    for step in steps:
        ids = np.random.default_rng(step).choice(3000, 330, replace=False) - 1500
        rows = random_rows(300, 16, step)
        writer.put("t", ids[:300], rows, step)
        writer.delete("t", ids[300:], step)
        writer.flush()
        truth |= as_dict(ids[:300], rows)
        for gone in ids[300:].tolist():
            truth.pop(gone, None)


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_released_data_directory_opens_whole_with_its_snapshots(start_versions, ending):
    shards, truth = start_versions(["released"] * 2, "--cache-size=256KiB"), {}
    with Client(shards[0].address) as client:
        client.create_table("t", 16)
        with client.writer("first") as writer:
            churn(writer, truth, range(1, 20))
        early = dict(truth)
        client.create_snapshot("early")
        with client.writer("second") as writer:
            churn(writer, truth, range(20, 40))
        listed = client.snapshots()
        for shard in shards:
            getattr(shard, ending)()
            upgrade(shard)

        assert contents(client, "t") == truth
        assert (client.progress().run, client.progress().step) == ("second", 39)
        with pytest.raises(errors.FencedError):
            put_once(client, "t", [0], random_rows(1, 16), run="first")
        assert client.snapshots() == listed
        assert contents(client, "t", snapshot="early") == early
        assert client.rollback("early").progress.step == 19
        for shard in shards:
            shard.kill()
        start_all(shards)
        assert contents(client, "t") == early


def test_a_writer_and_a_follower_carry_on_through_a_rolling_upgrade(start_versions):
    shards, truth = start_versions(["released"] * 2, "--cache-size=256KiB"), {}
    with Client(shards[0].address) as client, client.writer() as writer:
        client.create_table("t", 16)
        churn(writer, truth, range(1, 10))
        subscription = client.subscribe()
        mirror = Mirror().follow(subscription, 9)
        mirror.history.clear()
        for shard, steps in zip(shards, (range(10, 20), range(20, 30)), strict=True):
            assert shard.stop() == 0
            upgrade(shard)
            churn(writer, truth, steps)
        assert mirror.follow(subscription, 29).tables["t"] == truth == contents(client, "t")
        assert mirror.seen(events.CopyStarted) == []
