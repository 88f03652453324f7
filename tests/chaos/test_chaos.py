import contextlib

import pytest

from tests.chaos import fleet, harness
from tests.chaos.disks import Disk, NotMountedError
from tests.chaos.judge import BrokenPromise
from tests.chaos.sabotage import BUGS

pytestmark = pytest.mark.slow

SHORT_RUN = [
    "kill_in_write_back",
    "late_batches",
    "fill_disk",
    "kill_in_rollback",
    "kill_follower",
    "flip_byte",
    "lose_acknowledgements",
    "cut_log_tail",
    "damage_inside_log",
    "race_runs",
    "race_runs_with_tables_apart",
    "follower_outstays_log",
    "damage_changed_ids",
]


def test_the_promises_hold_under_a_short_run_of_faults(tmp_path):
    survived, passed = harness.run(tmp_path, SHORT_RUN, seed=1)
    assert set(survived) | {"fill_disk"} == set(SHORT_RUN)
    assert set(BUGS) - set(passed) == {"Resumable", "Atomic", "Preserved", "Movable"}


@pytest.fixture
def loop_devices(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        if reason := Disk(tmp_path_factory.mktemp("probe") / "disk", cleanup).lacking:
            pytest.skip(f"needs ext4 on a loop device: {reason}")


def test_a_disk_takes_no_other_file_system_for_its_own(loop_devices, tmp_path):
    with contextlib.ExitStack() as cleanup:
        ours, other = Disk(tmp_path / "ours", cleanup), Disk(tmp_path / "other", cleanup)
        with ours.root():
            pass
        for path in (other.path, tmp_path):
            ours.path = path
            with pytest.raises(NotMountedError), ours.root():
                pass


def test_the_promises_hold_when_the_power_is_cut(loop_devices, tmp_path):
    survived, _ = harness.run(tmp_path, ["cut_power", "cut_power_without_sync", "cut_power"])
    assert survived.total() == 3


def test_a_cut_of_the_power_loses_rows_that_were_not_synced(loop_devices, tmp_path, monkeypatch):
    monkeypatch.setitem(fleet.FLAGS, fleet.SYNCED, ())
    with pytest.raises(BrokenPromise) as caught:
        harness.run(tmp_path, ["cut_power"] * 8)
    assert caught.value.promise == "Durable"


IN_CI = {"Exact", "Durable", "Preserved", "Movable"}


@pytest.mark.parametrize(
    "promise", [pytest.param(p, marks=() if p in IN_CI else pytest.mark.thorough) for p in BUGS]
)
def test_each_checker_catches_a_bug_in_the_code_that_it_guards(tmp_path, monkeypatch, promise):
    monkeypatch.setenv("CHAOS_BUG", promise)
    fault = BUGS[promise][-1]
    workload = next(each for each in harness.WORKLOADS if fault in harness.faults_of(each))
    with pytest.raises(BrokenPromise) as caught:
        harness.run(tmp_path, [fault] * 5, impatient_with=promise, workload=workload)
    assert caught.value.promise == promise
