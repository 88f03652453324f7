"""The releases themselves against today's code: shards are upgraded first, and nothing is lost."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from ps_client import Client, errors
from tests.release.pages import blocks
from tests.support.released import TODAY, check_out, run_python
from tests.support.servers import free_port, importing_from, make_fleet, start_all
from tests.support.tables import as_dict, contents

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("released_program.py")
JOB = Path(__file__).with_name("released_job.py")
TRAINER = Path(__file__).with_name("released_trainer.py")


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
    ("client", "servers"), [("released", "released,today"), ("today", "today,today")]
)
def test_a_released_program_works_at_each_stage_of_an_upgrade(
    versions, start_versions, folder, client, servers
):
    address = start_versions(servers.split(","))[0].address
    said = run_python(versions[client], PROGRAM, cwd=folder, PS_ADDRESS=address)
    assert said == "all as expected\n"


@pytest.mark.torchrec
@pytest.mark.parametrize(
    ("page", "client"),
    [
        ("client", "today"),
        ("lookups", "today"),
        ("torchrec", "today"),
        ("dynamic-tables", "today"),
        ("resuming", "today"),
        ("restoring", "today"),
        ("serving", "today"),
        ("resuming", "released"),
        ("serving", "released"),
    ],
)
@pytest.mark.thorough
def test_the_released_manuals_samples_run(versions, start_versions, folder, page, client):
    text = (versions["released"] / "docs" / f"{page}.md").read_text()
    samples = blocks("python", text)
    assert any("assert" in sample for sample in samples)  # they check their own results
    (folder / "page.py").write_text("\n".join(samples))
    (shard,) = start_versions(["today"])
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


def test_a_client_refuses_an_older_shard_and_says_what_to_upgrade(start_versions):
    (shard,) = start_versions(["released"])
    with (
        Client(shard.address) as client,
        pytest.raises(errors.PSError, match="upgrade every shard"),
    ):
        client.tables()


@contextmanager
def released_job(source, shard, folder, program=JOB):
    """Gives a function that has the job go ten steps further, and perhaps take a snapshot."""
    environment = importing_from(source) | {"PS_ADDRESS": shard.address}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, program], env=environment, cwd=folder, **pipes) as job:

        def advance(snapshot=""):
            print(snapshot, file=job.stdin, flush=True)
            said = json.loads(job.stdout.readline())
            rows = np.float32(list(said["rows"].values()))
            return as_dict(np.array(list(map(int, said["rows"]))), rows), said["copies"]

        yield advance
    assert job.returncode == 0


@pytest.mark.parametrize(
    ("release", "ending"), [("0.1.0", "kill"), ("0.2.0", "kill"), ("0.2.0", "stop")]
)
def test_a_released_data_directory_opens_whole_with_its_snapshots(
    tmp_path_factory, versions, start_versions, folder, release, ending
):
    versions[release] = source = check_out(tmp_path_factory.mktemp("release"), release)
    shards = start_versions([release] * 2, "--cache-size=256KiB")
    with released_job(source, shards[0], folder) as advance:
        (early, _), (late, _), (truth, _) = advance("z-early"), advance("a-late"), advance()
    for shard in shards:
        getattr(shard, ending)()
        upgrade(shard)

    with Client(shards[0].address) as client:
        assert contents(client, "t") == truth
        assert (client.progress().run, client.progress().step) == ("released", 30)
        assert [each.name for each in client.snapshots()] == ["z-early", "a-late"]
        assert contents(client, "t", label="latest") == late
        assert client.rollback("z-early").progress.step == 10
        for shard in shards:
            shard.kill()
        start_all(shards)
        assert contents(client, "t") == early


def test_a_released_writer_and_follower_carry_on_through_a_rolling_upgrade(
    released, start_versions, folder
):
    shards = start_versions(["released"] * 2, "--cache-size=256KiB")
    with released_job(released, shards[0], folder) as advance:
        _, first_copies = advance()
        for shard in shards:
            assert shard.stop() == 0
            upgrade(shard)
            truth, copies = advance()
    assert copies == first_copies
    with Client(shards[0].address) as client:
        assert contents(client, "t") == truth


def test_a_released_trainer_and_its_replicas_carry_on_through_a_rolling_upgrade(
    released, start_versions, folder
):
    shards = start_versions(["released"] * 2)
    with released_job(released, shards[0], folder, TRAINER) as advance:
        _, first_copies = advance()
        for shard in shards:
            assert shard.stop() == 0
            upgrade(shard)
            _, copies = advance()
        truth, copies = advance()
    assert copies == first_copies
    with Client(shards[0].address) as client:
        assert contents(client, "0", label="latest") == truth
