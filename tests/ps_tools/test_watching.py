import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from ps_client import Client
from tests.support.inspecting import COMMAND, Inspector, fill, strict_json
from tests.support.servers import wait_until


def lines_of(text):
    return [strict_json(line) for line in text.splitlines()]


@pytest.mark.parametrize("any_client", ["fleet"], indirect=True)
def test_tail_shows_only_new_changes_as_they_come_and_ends_quietly(any_client):
    fill(any_client, "ebc.user", range(100))
    fill(any_client, "other", [1])
    command = [COMMAND, *Inspector(any_client).options, "tail", "user", "--json", "--values"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            events = map(strict_json, process.stdout)
            assert next(e for e in events if not e["loading"])["progress"]["step"] == 1
            with any_client.writer() as writer:
                writer.put("other", [2], [[0.0] * 4], step=2)
                writer.put("ebc.user", [-7], [[1.0, 2.0, 3.0, 4.0]], step=2)
                writer.delete("ebc.user", [5], step=2)
            rows, deleted = {}, []
            for event in events:
                if event["event"] == "changes":
                    rows.update(zip(event["ids"], event["values"], strict=True))
                    deleted += event["deleted"]
                elif event["progress"]["step"] == 2:
                    break
        finally:
            process.terminate()
        assert (rows, deleted, process.stderr.read()) == ({-7: [1, 2, 3, 4]}, [5], "")
        assert process.wait() == 130


@pytest.mark.slow
def test_sigterm_ends_a_sleeping_command_whichever_thread_gets_it(server):
    with Client(server.address) as client:
        fill(client, "t", [1])
        command = [COMMAND, *Inspector(client).options, "tail"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert "step 1" in process.stdout.readline()
            server.kill()  # so that no event wakes the main thread
            assert "subscription resumes" in process.stderr.readline()
            threads = sorted(thread.id for thread in psutil.Process(process.pid).threads())
            os.kill(next(each for each in threads if each != process.pid), signal.SIGTERM)
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_sigterm_ends_a_command_that_cannot_unwind():
    script = (
        "import threading\n"
        "from ps_client import exits\n"
        "exits.unwind_on_sigterm(0.1)\n"
        "try:\n"
        "    print(flush=True)\n"
        "    threading.Event().wait()\n"
        "finally:\n"
        "    threading.Event().wait()\n"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.terminate()
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_tail_begins_with_a_copy_and_resumes_from_a_cursor(client):
    fill(client, "t", range(3))
    inspect = Inspector(client)
    events = lines_of(inspect.text("tail", "--copy", "--json", "--count", 4))
    kinds = [event["event"] for event in events]
    assert kinds == ["copy_started", "changes", "copy_finished", "position"]
    assert events[1]["ids"] == [0, 1, 2]
    with client.writer() as writer:
        writer.put("t", [9], [[1.0] * 4], step=5)
        writer.delete("t", [0], step=5)
    text = inspect.text("tail", "--cursor", events[-1]["cursor"], "--count", 1, "--values")
    assert "t: set 1 row (9) at step 5" in text


def test_tail_refuses_bad_input_at_once(client):
    client.create_table("user", 1)
    inspect = Inspector(client)
    assert "did you mean" in inspect.error("tail", "usr")
    assert "cursor" in inspect.error("tail", "--cursor", "x")
    assert "encoding" in inspect.error("tail", "--encoding", "int3")


def test_top_puts_the_table_that_is_being_written_first(any_client):
    fill(any_client, "a-idle", range(500))
    any_client.create_table("z-busy", 1)
    done = threading.Event()

    def write():
        with any_client.writer("busy-run") as writer:
            while not done.wait(0.01):
                writer.put("z-busy", np.arange(50), np.ones((50, 1), np.float32))

    def view_with_writes():
        view = strict_json(Inspector(any_client).text("top", "--json", "--count", 1))
        return view["tables"][0]["rows_written_per_second"] > 0 and view

    thread = threading.Thread(target=write)
    thread.start()
    try:
        view = wait_until(view_with_writes)
    finally:
        done.set()
        thread.join()
    busy, idle = view["tables"]
    assert (busy["name"], idle["rows_written"], idle["rows_written_per_second"]) == (
        "z-busy",
        500,
        0,
    )
    assert "busy-run" in {writer["run"] for shard in view["shards"] for writer in shard["writers"]}


def test_top_shows_a_dead_shard_as_away_and_reads_fail_by_its_name(start_fleet):
    alive, dead = start_fleet([1, 1], "--cache-size", "8MiB")
    with Client(alive.address) as client:
        fill(client, "t", range(20))
        dead.kill()
        text = Inspector(client).text("top", "--count", 1)
        assert ["1", dead.address, "away"] in [line.split()[:3] for line in text.splitlines()]
        wait_until(lambda: dead.address in Inspector(client).error("scan", "t", "--timeout", 0.5))
