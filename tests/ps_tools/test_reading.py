import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from ps_client import TableSchema
from ps_tools.cli import app
from tests.support.inspecting import ADAGRAD, COMMAND, ODD_IDS, Inspector, fill, strict_json
from tests.support.servers import free_port, wait_until


def test_tables_lists_shapes_steps_and_counts(any_client):
    fill(any_client, "ebc.user", range(30), dim=8, dtype="float16", num_rows=1000, step=7)
    any_client.create_table("item", 4)
    inspect = Inspector(any_client)
    item, user = sorted(inspect.json("tables", "--count"), key=lambda table: table["dim"])
    assert (user["name"], user["dtype"], user["num_rows"]) == ("ebc.user", "float16", 1000)
    assert (user["stored_rows"], user["progress"]["step"], item["stored_rows"]) == (30, 7, 0)
    lines = [line.split() for line in inspect.text("tables").splitlines()]
    assert ["ebc.user", "embedding", "8", "float16", "1,000", "7", "settled"] in lines


def test_an_empty_model_points_to_the_others(client):
    client.create_table("t", 1)
    inspect = Inspector(client)
    assert client.model in inspect.text("tables", "--model", "nothing-here")
    assert inspect.json("tables", "--model", "nothing-here") == []


def test_shared_options_work_before_and_after_the_command(client):
    client.create_table("t", 1)
    options = [*Inspector(client).options, "--json"]
    for arguments in (["tables", *options], [*options, "tables"]):
        assert strict_json(CliRunner().invoke(app, arguments).stdout)[0]["name"] == "t"


def test_get_takes_negative_and_hex_ids_and_keeps_their_order(any_client):
    batch = fill(any_client, "ebc.user", ODD_IDS)
    written = dict(zip(ODD_IDS, batch.rows.tolist(), strict=True))
    asked = ["0x100000005", "-1", "6", "-0x8000000000000000", "0xFFFFFFFFFFFFFFFF", "005"]
    rows = Inspector(any_client).json("get", "user", *asked)
    assert [row["id"] for row in rows] == [2**32 + 5, -1, 6, -(2**63), -1, 5]
    assert [row["values"] for row in rows] == [written.get(row["id"]) for row in rows]
    assert [row["found"] for row in rows] == [True, True, False, True, True, True]
    assert "missing" in Inspector(any_client).text("get", "user", 6)


@pytest.mark.parametrize("text", ["1.5", "abc", "--stat", str(2**64), "0x1" + "0" * 16, ""])
def test_what_is_not_an_id_is_named(client, text):
    client.create_table("t", 2)
    assert text in Inspector(client).error("get", "t", text)


def test_get_by_raw_id_with_state_from_a_snapshot(any_client):
    batch = fill(any_client, "mch", range(9), state=ADAGRAD, raw_ids=True)
    any_client.create_snapshot("before")
    fill(any_client, "mch", range(9), state=ADAGRAD, raw_ids=True, seed=1)
    arguments = ["get", "mch", batch.raw_ids[4], 1, "--raw", "--state", "--snapshot", "before"]
    row, missing = Inspector(any_client).json(*arguments)
    assert (row["id"], row["values"]) == (4, batch.rows[4].tolist())
    assert row["state"] == {name: values[4].tolist() for name, values in batch.state.items()}
    assert (missing["id"], missing["raw_id"], missing["found"]) == (None, 1, False)
    assert "state momentum" in Inspector(any_client).text(*arguments, "--full")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_json_is_valid_for_nan_and_infinity(client, dtype):
    client.create_table("t", 4, dtype, allow_non_finite=True)
    with client.writer() as writer:
        writer.put("t", [1], [[np.nan, np.inf, -np.inf, 0.5]])
    for arguments in (["get", "t", 1], ["scan", "t"]):
        assert Inspector(client).json(*arguments)[0]["values"] == [
            "NaN",
            "Infinity",
            "-Infinity",
            0.5,
        ]
        assert "nan" in Inspector(client).text(*arguments)


def test_scan_keeps_to_its_range_and_says_when_rows_are_left(any_client):
    batch = fill(any_client, "t", range(-50, 50))
    inspect = Inspector(any_client)
    assert [row["values"] for row in inspect.json("scan", "t")] == batch.rows.tolist()
    rows = inspect.json("scan", "t", "--first", -3, "--last", "0x10", "--limit", 5)
    assert [row["id"] for row in rows] == [-3, -2, -1, 0, 1]
    assert "--first -30" in inspect.text("scan", "t")
    assert "More rows" not in inspect.text("scan", "t", "--limit", 0)
    assert inspect.json("scan", "t", "--first", 99) == []
    assert "above" in inspect.error("scan", "t", "--first", 2, "--last", 1)


def test_reading_a_loading_table_warns(client):
    with client.writer() as writer:
        writer.declare(TableSchema("t", 1), replace=True)
        writer.put("t", [1], [[1.0]])
        wait_until(client.tables)
        assert "loading" in Inspector(client).run("scan", "t").stderr
        writer.end_replace("t")


def test_an_unknown_table_suggests_the_nearest(client):
    client.create_table("user", 1)
    for arguments in (["get", "usr", 1], ["scan", "usr"], ["drop", "usr"]):
        assert "did you mean 'user'" in Inspector(client).error(*arguments)


def test_names_are_never_markup_or_escapes(client):
    name = "[red]:smile:[/blue]"
    fill(client, name, [1])
    inspect = Inspector(client)
    for arguments in (["tables"], ["stats"], ["get", name, 1], ["top", "--count", 1]):
        assert name in inspect.text(*arguments)
    assert "\x1b" not in inspect.error("get", "\x1b[2J\nx", 1)


def test_stats_add_up_over_shards_and_show_writers_and_followers(any_client):
    any_client.create_table("t", 1)
    inspect = Inspector(any_client)
    with any_client.writer("run-7") as writer, any_client.subscribe(name="watcher") as follower:
        writer.put("t", np.arange(1234), np.ones((1234, 1), np.float32), step=3)
        writer.flush()
        wait_until(lambda: follower.poll(1) and follower.connected)
        shards, text = inspect.json("stats"), inspect.text("stats")
    assert sum(shard["tables"][0]["rows_written"] for shard in shards) == 1234
    lines = [line.split()[:3] for line in text.splitlines()]
    assert ["t", "3", "1,234"] in lines and ["run-7", "0", "3"] in lines and "watcher" in text


def test_drop_takes_exact_names_and_drops_all_or_none(any_client):
    for name in ("ebc.a", "ebc.b", "ebc.c"):
        any_client.create_table(name, 1)
    inspect = Inspector(any_client)
    assert "exact name" in inspect.error("drop", "ebc.a", "b")
    assert len(any_client.tables()) == 3
    assert inspect.json("drop", "ebc.a", "ebc.b") == {"dropped": ["ebc.a", "ebc.b"]}
    assert [table.name for table in any_client.tables()] == ["ebc.c"]


def test_an_unreachable_server_gives_one_line():
    address = f"127.0.0.1:{free_port()}"
    done = subprocess.run(
        [COMMAND, "tables", "--address", address], capture_output=True, text=True, timeout=120
    )
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "") and address in line


def test_a_closed_pipe_is_quiet(client):
    fill(client, "t", range(5000), dim=16)
    command = [COMMAND, *Inspector(client).options, "scan", "t", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b'[{"id": 0')
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_starting_imports_nothing_heavy():
    heavy = "{'torch', 'pyarrow', 'numba', 'jinja2'}"
    script = f"import sys, ps_tools.cli; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
