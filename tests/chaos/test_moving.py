import pytest

from tests.chaos import harness

pytestmark = [pytest.mark.slow, pytest.mark.torchrec]

SHORT_RUN = [
    "kill_mover_at_each_stage",
    "wipe_shards_under_job",
    "kill_all_in_a_move",
    "wipe_shards_and_restart_all",
]


@pytest.mark.timeout(900)
def test_a_job_equals_its_twin_after_moves_to_three_shards_and_back_and_lost_disks(tmp_path):
    survived, passed = harness.run(tmp_path, SHORT_RUN, workload="moving")
    assert list(survived) == SHORT_RUN
    assert passed["reads by label"] and passed["predictions under a label"]
