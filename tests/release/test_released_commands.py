"""Types the commands of the last release's manual, word for word."""

import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from safetensors.numpy import save_file

from ps_client import Client
from tests.release.pages import blocks, commands_by_section, open_terminal, running
from tests.support.inspecting import ADAGRAD, Inspector, contents, fill, stored
from tests.support.servers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

ENDLESS = ("ps-inspect top", "ps-inspect tail")


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
def typed(released, client, tmp_path, monkeypatch):
    """Gives a page's blocks, each as a list of `ps-inspect` commands."""
    open_terminal(tmp_path / "reader", monkeypatch)
    monkeypatch.setenv("PS_ADDRESS", client.address)
    monkeypatch.setenv("PS_MODEL", client.model)
    fill(client, "user", [-1, 7, 31, *range(100, 300)], state=ADAGRAD, raw_ids=True)
    fill(client, "item", range(30), num_rows=30)
    client.promote(client.create_snapshot("s1").name)
    return lambda page: [
        [line for line in block.splitlines() if line.startswith("ps-inspect")]
        for block in blocks("sh", (released / "docs" / page).read_text())
    ]


def run_all(client, commands):
    """Confirms whatever asks. Options of a command's own come last, and so win."""
    for command in commands:
        words = shlex.split(command, comments=True)[1:]
        Inspector(client).text(*words, *["--yes"] * (words[0] == "rollback"))


def test_rows_snapshots_and_labels_are_inspected(typed, client, tmp_path):
    reading, analysing, (creating, *reverting), promoting, reporting = typed("cli.md")
    before = contents(stored(client, "user"))
    run_all(client, [creating])
    fill(client, "user", [7], step=2, seed=1, state=ADAGRAD, raw_ids=True)
    run_all(client, [each for each in reading if not each.startswith(ENDLESS)] + analysing)
    client.promote("s1", "canary")
    run_all(client, [*reverting, *promoting, reporting[0]])
    (report := tmp_path / "reader" / "changes.html").unlink()
    run_all(client, reporting[1:])
    assert contents(stored(client, "user")) == before and "user" in report.read_text()
    assert client.labels()["production"].snapshot == "before-tuning"
    assert "canary" not in client.labels()


def test_top_shows_the_tables(typed):
    with running(typed("cli.md")[0][-2]) as top:
        assert any("user" in line for line in top.stdout)


def test_tail_shows_a_change(typed, client):
    with running(typed("cli.md")[0][-1]) as tail:
        wait_until(lambda: client.stats()[0]["followers"])
        fill(client, "user", [4711], step=2, state=ADAGRAD, raw_ids=True)
        assert any("4711" in line for line in tail.stdout)


def test_files_are_exported_and_imported(typed, client):
    exporting, importing, _ = typed("files.md")
    rows, ids = np.arange(12, dtype=np.float32).reshape(3, 4), np.array([5, 6, 9])
    for folder in ("my-model", "vectors"):
        Path(folder).mkdir()
    save_file({"bag.weight": rows, "mlp.weight": rows}, "my-model/model.safetensors")
    parquet.write_table(pa.table({"item_id": ids, "v": rows.tolist()}), "vectors/0.parquet")
    np.save("item.npy", rows)
    np.save("item_ids.npy", ids)
    run_all(client, [*exporting, importing[0]])
    with Client(client.address, "restored") as restored:
        assert contents(stored(restored, "user")) == contents(stored(client, "user"))
    for number, command in enumerate(importing[1:]):
        with Client(client.address, f"imported-{number}") as imported:
            run_all(imported, [command])
            assert stored(imported, imported.tables()[0].name).rows.tolist() == rows.tolist()


def test_a_model_is_copied(typed, client, start_server):
    other = start_server().address
    for command in typed("files.md")[-1]:
        command = re.sub(r"(new|serving):50051", other, command)
        run_all(client, [command.replace("old:50051", client.address)])
        is_beside = "--to-model" in command
        to = (client.address, "experiment") if is_beside else (other, client.model)
        with Client(*to) as copy:
            assert contents(stored(copy, "item")) == contents(stored(client, "item"))
            for table in copy.tables():
                copy.drop_table(table.name)


def test_the_faiss_recipe_finds_the_neighbors(typed, released, client):
    (command,) = commands_by_section(released / "docs/recipes.md")["Keep a vector index fresh"]
    rows = stored(client, "item").rows
    nearest = [row for row in np.argsort(-rows @ rows[17]).tolist() if row != 17][:5]
    with running(command.replace("examples/", f"{released}/examples/")) as index:
        assert index.stdout.readline().endswith(f": {nearest}\n")
