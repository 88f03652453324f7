"""Retention as the pure function that it is, on histories that are written out by hand."""

from ps_client.snapshots.history import History
from ps_client.snapshots.retention import expired
from ps_core.v1 import service_pb2 as rpc


def history(*snapshots, head=None, releases=(), lost=(), lacking=()):
    """Two shards. A snapshot is "LINEAGE STEP", with "named", "mixed" or "from PARENT" after it."""
    parts, parent = [], ""
    for order, text in enumerate(snapshots, 1):
        lineage, step, *traits = text.split()
        parts.append(
            rpc.Snapshot(
                name=lineage + step,
                token=lineage + step,
                parent=traits[-1] if "from" in traits else parent,
                lineage=lineage,
                order=order,
                time=-order,  # a clock that runs backwards
                expires="named" not in traits,
                progress={
                    "run": lineage,
                    "epoch": 1,
                    "step": int(step),
                    "settled": "mixed" not in traits,
                },
            )
        )
        parent = parts[-1].token
    head = head or parent
    at = rpc.Head(snapshot=head, lineage=head[0], order=100)
    promotions = [{"snapshot": name, "version": number} for number, name in enumerate(releases)]
    common = {
        "head": at,
        "labels": [{"name": "production", "history": promotions}] * bool(releases),
    }
    fewer = [part for part in parts if part.name not in lacking]
    answers = (
        rpc.ListSnapshotsResponse(snapshots=parts, **common),
        rpc.ListSnapshotsResponse(snapshots=fewer, lost_tables=lost, **common),
    )
    return History("m", answers)


def gone(known, keep=2):
    return [each.name for each in expired(known, keep)]


def test_the_newest_of_the_lineage_stay_whatever_the_clock_says():
    assert gone(history("a 1", "a 2", "a 3", "a 4")) == ["a1", "a2"]


def test_a_named_snapshot_stays_and_takes_no_other_ones_place():
    assert gone(history("a 1 named", "a 2", "a 3", "a 4", "a 5 named")) == ["a2"]


def test_the_last_three_releases_stay():
    known = history(*(f"a {n}" for n in range(1, 8)), releases=["a1", "a2", "a3", "a4", "a3"])
    assert gone(known) == ["a1", "a5"]


def test_snapshots_that_are_not_whole_push_out_none_that_is():
    known = history("a 1", "a 2", "a 3", "a 4 mixed", "a 5", lacking=["a3", "a5"])
    assert gone(known) == ["a3", "a4"]


def test_after_a_rollback_the_targets_ancestors_stay_and_the_abandoned_tip_for_a_while():
    steps = ["a 1", "a 2", "a 3", "a 4"]
    assert gone(history(*steps, head="a2")) == ["a3"]
    assert gone(history(*steps, "a 5 from a2")) == ["a1", "a3"]
    assert gone(history(*steps, "a 5 from a2", "a 6")) == ["a1", "a2", "a3", "a4"]


def test_an_abandoned_tip_of_mixed_steps_does_not_stand_in_for_a_whole_one():
    assert gone(history("a 1", "a 2", "a 3", "a 4 mixed", head="a1")) == ["a2"]


def test_three_replaced_lineages_and_the_longest_keep_their_final_snapshot():
    known = history("a 1", "a 900", "b 5", "c 4", "c 5", "d 5", "e 5", "f 1")
    assert gone(known) == ["a1", "b5", "c4"]


def test_a_lineage_that_ended_in_mid_step_also_keeps_its_last_whole_snapshot():
    assert gone(history("a 1", "a 2", "a 3 mixed", "b 1", "b 2")) == ["a1"]


def test_nothing_expires_while_a_shard_has_lost_history():
    assert gone(history("a 1", "a 2", "a 3", "a 4", lost=["t"], lacking=["a1"])) == []
