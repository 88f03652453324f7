import numpy as np
import pytest

from tests.support.inspecting import ADAGRAD, Inspector, contents, fill, stored
from tests.support.servers import wait_until


def test_a_snapshot_is_created_listed_rolled_back_to_and_deleted(any_client):
    good = fill(any_client, "t", range(50), step=4)
    inspect = Inspector(any_client)
    assert "is at one step (4)" in inspect.text("snapshot", "create", "good")
    assert "exists" in inspect.error("snapshot", "create", "good")
    (listed,) = inspect.json("snapshot", "list")
    assert (listed["name"], listed["progress"]["settled"]) == ("good", True)
    fill(any_client, "t", range(80), step=9, seed=1)
    assert "is at one step (4)" in inspect.text("rollback", "good")
    assert contents(stored(any_client, "t")) == contents(good)
    assert "was at one step (4)" in inspect.text("snapshot", "delete", "good")
    assert "no snapshots" in inspect.text("snapshot", "list")
    for arguments in (["rollback"], ["diff"], ["snapshot", "delete"]):
        assert "no snapshot 'good'" in inspect.error(*arguments, "good")


def test_a_label_may_be_rolled_back_to_and_is_not_mistaken_for_a_snapshot(client):
    good = fill(client, "t", range(5), step=4)
    client.promote(client.create_snapshot("good").name)
    fill(client, "t", range(8), step=9, seed=1)
    client.create_snapshot("bad")
    inspect = Inspector(client)
    assert "its snapshot 'good'" in inspect.error("rank", "t", "--snapshot", "production")
    assert "as the label" in inspect.error("get", "t", 1, "--snapshot", "production")
    assert "back to 'good'" in inspect.text("rollback", "production")
    assert contents(stored(client, "t")) == contents(good)


def test_each_command_says_when_a_snapshot_is_not_at_one_step(client):
    client.create_table("t", 1)
    inspect = Inspector(client)
    with client.writer() as writer:
        writer.put("t", [1], [[1.0]], step=3)
        writer.advance(3)
        wait_until(lambda: client.progress().step == 3)
        assert "not at one step" in inspect.text("snapshot", "create", "mid")
    assert "not at one step" in inspect.text("snapshot", "list")
    for arguments in (["diff"], ["rollback"], ["snapshot", "delete"]):
        assert "not at one step" in inspect.text(*arguments, "mid")


@pytest.mark.parametrize("any_client", ["fleet"], indirect=True)
def test_diff_counts_added_removed_and_changed_rows_across_pages(any_client):
    old = fill(any_client, "wide", range(0, 1200, 2), dim=2048)
    for name in ("same", "dropped", "reshaped"):
        fill(any_client, name, range(3))
    any_client.create_snapshot("a")
    with any_client.writer() as writer:
        writer.put("wide", old.ids[[1, 400]], np.zeros((2, 2048), np.float32))
        writer.put("wide", old.ids[:1], old.rows[:1], step=9)
        writer.put("wide", [-5, 601, 5000], old.rows[:3])
        writer.delete("wide", old.ids[200:390])
    for name in ("dropped", "reshaped"):
        any_client.drop_table(name)
    fill(any_client, "reshaped", range(2), dim=5)
    fill(any_client, "new", range(7))
    any_client.create_snapshot("b")
    inspect = Inspector(any_client)
    found = inspect.json("diff", "a")
    tables = {table["table"]: table for table in found["tables"]}
    assert {
        name: (t["status"], *(t[kind]["count"] for kind in ("added", "removed", "changed")))
        for name, t in tables.items()
    } == {
        "wide": ("changed", 3, 190, 2),
        "same": ("same", 0, 0, 0),
        "dropped": ("removed", 0, 3, 0),
        "reshaped": ("replaced", 2, 3, 0),
        "new": ("added", 7, 0, 0),
    }
    wide = tables["wide"]
    assert (wide["changed"]["first_ids"], wide["added"]["first_ids"]) == ([2, 800], [-5, 601, 5000])
    assert (wide["unchanged"], wide["largest_change"]) == (408, np.abs(old.rows[[1, 400]]).max())
    assert "differ: 4 of 5" in inspect.text("diff", "a", "b")
    assert (
        inspect.json("diff", "b")["same"] and inspect.json("diff", "a", "--table", "same")["same"]
    )


def test_diff_compares_optimizer_state_on_request(client):
    batch = fill(client, "t", range(4), state=ADAGRAD)
    client.create_snapshot("a")
    fill(client, "velocity", range(2), kind="optimizer")
    with client.writer() as writer:
        writer.put("t", batch.ids[:1], batch.rows[:1])
    assert Inspector(client).json("diff", "a")["same"]
    assert Inspector(client).json("diff", "a", "--state")["tables"][0]["changed"]["count"] == 1
