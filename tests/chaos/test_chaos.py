from pathlib import Path

import pytest

from tests.chaos import harness
from tests.chaos.checkers import BrokenPromise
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
]


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])  # where the actors are importable


def test_the_promises_hold_under_a_short_run_of_faults(tmp_path):
    survived, passed = harness.run(tmp_path, SHORT_RUN, seed=1)
    assert set(survived) | {"fill_disk"} == set(SHORT_RUN) and set(passed) == set(BUGS)


@pytest.mark.parametrize("promise", BUGS)
def test_each_checker_catches_a_bug_in_the_code_that_it_guards(tmp_path, monkeypatch, promise):
    monkeypatch.setenv("CHAOS_BUG", promise)
    with pytest.raises(BrokenPromise) as caught:
        harness.run(tmp_path, [BUGS[promise][-1]] * 5, impatient_with=promise)
    assert caught.value.promise == promise
