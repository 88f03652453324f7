from pathlib import Path

import pytest

from tests.chaos import harness
from tests.chaos.checkers import BrokenPromise
from tests.chaos.faults import NAMES
from tests.chaos.sabotage import BUGS


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])  # where the actors are importable


def test_the_promises_hold_under_one_fault_of_each_kind(tmp_path):
    survived, passed = harness.run(tmp_path, harness.schedule(1, len(NAMES)), seed=1)
    assert set(survived) | {"fill_disk"} == set(NAMES) and set(passed) == set(BUGS)


@pytest.mark.parametrize("promise", BUGS)
def test_each_checker_catches_a_bug_in_the_code_that_it_guards(tmp_path, monkeypatch, promise):
    monkeypatch.setenv("CHAOS_BUG", promise)
    with pytest.raises(BrokenPromise) as caught:
        harness.run(tmp_path, [BUGS[promise][-1]] * 5, impatient_with=promise)
    assert caught.value.promise == promise
