import pytest

from tests.chaos import harness

pytestmark = [pytest.mark.slow, pytest.mark.torchrec]

SHORT_RUNS = {
    "fused": ["terminate_job", "move_label", "kill_shard", "overwrite_model"],
    "ssd": ["interrupt_idle_job", "kill_and_resume", "wipe_shard", "roll_back_and_resume"],
    "fsdp2": ["interrupt_job", "terminate_idle_job", "snapshot_in_outage", "lose_shard_while_down"],
}


@pytest.mark.parametrize("workload", SHORT_RUNS)
@pytest.mark.thorough
def test_every_settled_step_is_the_trainers_own_under_a_short_run_of_faults(tmp_path, workload):
    survived, passed = harness.run(tmp_path, SHORT_RUNS[workload], workload=workload)
    assert list(survived) == SHORT_RUNS[workload] and passed["settled steps"] > len(survived)
