"""rank, neighbors, history and describe, and the rows that diff names."""

import itertools
import math

import numpy as np
import pytest

from ps_client import Client
from ps_tools.cli.invocation import Invocation
from ps_tools.cli.states import States
from tests.support.inspecting import ODD_IDS, Inspector, fill
from tests.support.servers import wait_until

DIM = 1024  # so that a scan has several pages


def ids_of(rows):
    return [row["id"] for row in rows]


def first(values, count=10, sign=-1):
    """The ids with the highest values, and of equal ones the lowest id."""
    return sorted(values, key=lambda row_id: (sign * values[row_id], row_id))[:count]


@pytest.fixture(scope="module")
def model(shared_fleet):
    """An inspector, the rows at the label production and now, and the steps of the latter."""
    with Client(shared_fleet[0].address, "ranked") as client:
        batch = fill(client, "ebc.user", [*ODD_IDS, *range(100, 1600)], DIM, step=90)
        old = dict(zip(batch.ids.tolist(), batch.rows.tolist(), strict=True))
        client.create_snapshot("a")
        client.promote("a")
        client.create_snapshot("b")
        new, steps = dict(old), dict(zip(old, batch.steps.tolist(), strict=True))
        with client.writer() as writer:
            for scale, row_id in enumerate([-1, 7, *range(101, 1600, 100)], 2):
                new[row_id] = (np.float32(old.get(row_id, old[0])) * scale / 8).tolist()
                steps[row_id] = 100
                writer.put("ebc.user", [row_id], np.float32([new[row_id]]), step=100)
            writer.delete("ebc.user", [5], step=100)
            del new[5], steps[5]
        yield Inspector(client), old, new, steps


def test_rank_and_describe_name_the_extreme_rows(model):
    inspect, old, new, steps = model
    norms = {row_id: math.hypot(*row) for row_id, row in new.items()}
    ages = {row_id: 100 - step for row_id, step in steps.items()}
    rows = inspect.json("rank", "user", "--by", "norm")["rows"]
    assert ids_of(rows) == first(norms)
    assert [row["norm"] for row in rows] == pytest.approx([norms[i] for i in first(norms)])
    assert ids_of(inspect.json("rank", "user", "--lowest")["rows"]) == first(norms, sign=1)
    rows = inspect.json("rank", "user", "--by", "age", "--limit", 700)["rows"]
    assert [(row["id"], row["age"]) for row in rows] == [(i, ages[i]) for i in first(ages, 700)]
    then = first({row_id: math.hypot(*row) for row_id, row in old.items()})
    lines = inspect.text("rank", "user", "--label", "production").splitlines()
    assert [int(line.split()[0]) for line in lines[-10:]] == then

    found = inspect.json("describe", "user")
    assert ids_of(found["norm"]["highest"]) == first(norms, 5)
    assert ids_of(found["norm"]["lowest"]) == first(norms, 5, sign=1)
    assert ids_of(found["age"]["highest"]) == first(ages, 5)
    assert f"Highest: id {first(norms)[0]} (" in inspect.text("describe", "user")


def test_rank_and_diff_name_the_rows_that_drifted_furthest(model):
    inspect, old, new, _ = model
    drifts = {i: math.dist(old[i], new[i]) for i in old if i in new and old[i] != new[i]}
    found = inspect.json("rank", "user", "--by", "drift", "--limit", 99)
    assert (found["since"], ids_of(found["rows"])) == ("a", first(drifts, 99))
    assert {row["id"]: row["drift"] for row in found["rows"]} == pytest.approx(drifts)
    assert inspect.json("diff", "production")["tables"][0]["movers"] == found["rows"][:10]
    lines = [line.split()[:2] for line in inspect.text("diff", "a").splitlines()]
    assert lines[-12:-2] == [["ebc.user", str(row_id)] for row_id in first(drifts)]
    assert "No row has moved" in inspect.text("rank", "user", "--by", "drift", "--snapshot", "b")


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_neighbors_are_those_of_a_plain_search(model, metric):
    inspect, _, new, _ = model
    query = np.array(new[-1])
    score = {
        "cosine": lambda row: query @ row / math.hypot(*row) / math.hypot(*query),
        "dot": lambda row: query @ row,
        "l2": lambda row: math.dist(query, row),
    }[metric]
    scores = {row_id: score(row) for row_id, row in new.items() if row_id != -1}
    expected = first(scores, sign=1 if metric == "l2" else -1)
    for spelling in (-1, 2**64 - 1):
        rows = inspect.json("neighbors", "user", spelling, "--metric", metric)["rows"]
        assert ids_of(rows) == expected
        assert [row[metric] for row in rows] == pytest.approx([scores[i] for i in expected])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rows_of_zeros_nan_and_infinity(client, dtype):
    client.create_table("t", 2, dtype, allow_non_finite=True)
    inspect = Inspector(client)
    assert inspect.json("rank", "t")["rows"] == []
    rows = [[0, 0], [np.nan, 1], [60_000, 60_000], [1, 1], [np.inf, 0], [-1, 0]]
    with client.writer() as writer:
        writer.put("t", range(6), [[1.0, 1.0]] * 6)
        writer.flush()
        client.create_snapshot("ones")
        writer.put("t", range(6), rows)
    assert ids_of(inspect.json("rank", "t")["rows"]) == [1, 4, 2, 3, 5, 0]
    assert ids_of(inspect.json("rank", "t", "--by", "drift")["rows"]) == [1, 4, 2, 5, 0]
    norms = inspect.json("describe", "t")["norm"]
    assert (ids_of(norms["non_finite"]), ids_of(norms["highest"])) == ([1, 4], [2, 3, 5, 0])
    assert ids_of(inspect.json("neighbors", "t", 3)["rows"]) == [2, 5]
    assert ids_of(inspect.json("neighbors", "t", 0, "--metric", "l2")["rows"]) == [5, 3, 2]
    assert "--metric l2" in inspect.error("neighbors", "t", 0)
    assert "NaN" in inspect.error("neighbors", "t", 1)
    assert "no row with id 6" in inspect.error("neighbors", "t", 6)


def test_drift_says_what_it_cannot_be_measured_from(client):
    fill(client, "t", range(3))
    inspect, drift = Inspector(client), ["rank", "t", "--by", "drift"]
    assert "has none" in inspect.error(*drift)
    client.create_snapshot("narrow")
    assert "has none" in inspect.error(*drift, "--snapshot", "narrow")
    client.drop_table("t")
    fill(client, "other", [1])
    client.create_snapshot("without")
    fill(client, "t", range(3), dim=5)
    assert "'without' has no table 't'" in inspect.error(*drift)
    assert "4 x float32" in inspect.error(*drift, "--since", "narrow")
    assert "--by drift" in inspect.error("rank", "t", "--since", "narrow")


def test_history_follows_a_row_through_its_life(any_client):
    def snapshot(name, step, rows):
        with any_client.writer() as writer:
            writer.delete("ebc.t", [-1], step)
            writer.put("ebc.t", [-1] if rows else [3], rows or [[0.0, 0.0]], step)
        any_client.create_snapshot(name)

    fill(any_client, "other", [1])
    any_client.create_snapshot("before")
    any_client.create_table("ebc.t", 2)
    snapshot("born", 1, [[3.0, 4.0]])
    snapshot("gone", 2, None)
    snapshot("back", 3, [[3.0, 16.0]])
    any_client.promote("born")
    any_client.drop_table("ebc.t")
    inspect = Inspector(any_client)
    found = inspect.json("history", "t", "0xffffffffffffffff")
    assert (found["table"], found["id"]) == ("ebc.t", -1)
    keys = ("snapshot", "status", "step", "values", "drift")
    assert [tuple(map(entry.get, keys)) for entry in found["history"]] == [
        ("before", "no table", None, None, None),
        ("born", "found", 1, [3, 4], None),
        ("gone", "missing", None, None, None),
        ("back", "found", 3, [3, 16], 12),
        (None, "no table", None, None, None),
    ]
    last = inspect.text("history", "t", -1, "--label", "production", "--limit", 1).splitlines()[3:]
    assert [" ".join(line.split()) for line in last] == ["born latest, production 1 5 - 3 4"]
    assert "did you mean" in inspect.error("history", "othr", 1)


def test_raw_ids_are_taken_and_shown(any_client):
    batch = fill(any_client, "mch", range(9), raw_ids=True)
    inspect = Inspector(any_client)
    by_slot = inspect.json("neighbors", "mch", 4)
    assert inspect.json("neighbors", "mch", batch.raw_ids[4], "--raw") == by_slot
    assert [row["raw_id"] for row in by_slot["rows"]] == batch.raw_ids[
        ids_of(by_slot["rows"])
    ].tolist()
    (live,) = inspect.json("history", "mch", batch.raw_ids[4], "--raw")["history"]
    assert (live["id"], live["values"]) == (4, batch.rows[4].tolist())


@pytest.mark.slow
def test_a_snapshot_does_not_expire_while_a_command_is_busy_with_another(start_server):
    server = start_server("--lease-seconds", 1)
    with Client(server.address) as client, client.writer() as writer:

        def cut(step):
            writer.put("t", [1], [[float(step)]], step)
            return writer.cut(step, keep=1).result(60)

        client.create_table("t", 1)
        first, invocation = cut(1), Invocation(server.address)
        steps = itertools.count(3)
        with invocation.cleanup:
            source = States(invocation).open(first)
            # A read alone keeps a snapshot for one lease, which has passed once this one is gone.
            second = cut(2)
            client.get("t", [1], snapshot=second.name)
            wait_until(lambda: cut(next(steps)) and second not in client.snapshots())
            assert next(source.rows("t")).rows.tolist() == [[1.0]]
        wait_until(lambda: cut(next(steps)) and first not in client.snapshots())


def test_describe_counts_every_row_in_the_right_bin(any_client):
    batch = fill(any_client, "t", range(3000), dim=8, step=5000, allow_non_finite=True)
    with any_client.writer() as writer:
        writer.put("t", [-1, -2], [[0.0] * 8, [np.nan] * 8], step=5000)
    found = Inspector(any_client).json("describe", "t")
    assert [found[key] for key in ("rows", "zero", "non_finite", "step")] == [3002, 1, 1, 5000]
    norms = np.sqrt((batch.rows.astype(float) ** 2).sum(axis=1))
    zeros, *bins = found["norm"]["histogram"]
    assert zeros == {"from": 0, "to": 0, "rows": 1} and 6 <= len(bins) <= 12
    assert [b["rows"] for b in bins] == [
        ((norms >= b["from"]) & (norms < b["to"])).sum() for b in bins
    ]
    assert found["norm"]["mean"] == pytest.approx(norms.sum() / 3001)
    ages, bins = np.append(5000 - batch.steps, [0, 0]), found["age"]["histogram"]
    assert [b["rows"] for b in bins] == [
        ((ages >= b["from"]) & (ages <= b["to"])).sum() for b in bins
    ]
    assert sum(b["rows"] for b in bins) == 3002 and found["age"]["max"] == ages.max()
    assert "█" in Inspector(any_client).text("describe", "t")
    assert Inspector(any_client).json("describe", "t", "--limit", 7)["rows"] == 7


def test_describe_takes_an_empty_table(client):
    client.create_table("t", 2)
    assert "0 rows" in Inspector(client).text("describe", "t")
    assert Inspector(client).json("describe", "t")["norm"]["mean"] is None
