import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.servers import free_port

pytestmark = [pytest.mark.torchrec, pytest.mark.slow]

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = 50


@pytest.mark.thorough
def test_the_served_models_held_out_loss_falls_as_the_example_trains(client, monkeypatch):
    monkeypatch.setenv("PS_ADDRESS", client.address)
    monkeypatch.setenv("PS_MODEL", client.model)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # What torchrun would set for one rank.
    rank = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in rank.items():
        monkeypatch.setenv(name, str(value))

    serve = [sys.executable, EXAMPLES / "dlrm_serve.py", f"--until-step={STEPS}", "--every=1"]
    train = [sys.executable, EXAMPLES / "dlrm_train.py", f"--steps={STEPS}"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as serving:
        try:
            guess, untrained = (float(serving.stdout.readline().split()[-1]) for _ in range(2))
            subprocess.run(train, check=True, timeout=240)
            output = serving.stdout.read()
            serving.wait()
        finally:
            serving.kill()
    print(output)
    assert serving.returncode == 0
    steps, losses = zip(*re.findall(r"step (\d+)  held-out log loss ([\d.]+)", output), strict=True)
    assert int(steps[-1]) == STEPS
    assert float(losses[-1]) < min(guess, untrained) - 0.02


@pytest.mark.thorough
def test_production_survives_a_killed_trainer_and_never_serves_the_diverged_model():
    done = subprocess.run(
        [sys.executable, EXAMPLES / "canary" / "run.py"], stdout=subprocess.PIPE, text=True
    )
    print(done.stdout)
    assert done.returncode == 0
    first, second = map(int, re.findall(r"starts at step (\d+)", done.stdout))
    assert first == 0 < 300 <= second
    promoted, held, served = (
        set(re.findall(rf"{verb} step (\d+), loss ([\d.]+)", done.stdout))
        for verb in ("promotes", "holds back", "serves")
    )
    assert served <= promoted
    assert max(float(loss) for _, loss in held) > 2 * max(float(loss) for _, loss in served)


def test_the_faiss_index_finds_the_neighbors_of_the_rows_as_they_are(client, monkeypatch):
    monkeypatch.setenv("PS_ADDRESS", client.address)
    monkeypatch.setenv("PS_MODEL", client.model)
    rows = np.random.default_rng(0).standard_normal((200, 8), np.float32)
    client.create_table("tower.items", 8, num_rows=200)

    def nearest(without=()):
        return [i for i in np.argsort(-rows @ rows[7]).tolist() if i not in (7, *without)][:5]

    def wait_for(expected):
        assert any(line.endswith(f": {expected}\n") for line in example.stdout)

    command = [sys.executable, EXAMPLES / "faiss_index.py", "items", "7"]
    with client.writer() as writer:
        writer.put("tower.items", np.arange(200), rows, 1)
        writer.flush()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example:
            try:
                wait_for(before := nearest())
                rows[before[1]], rows[before[4]] = -rows[7], 9 * rows[7]
                writer.put("tower.items", before, rows[before], 2)
                writer.delete("tower.items", before[:1], 2)
                writer.flush()
                wait_for(nearest(without=before[:1]))
            finally:
                example.kill()
