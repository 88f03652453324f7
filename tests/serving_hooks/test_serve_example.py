import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import free_port

pytestmark = [pytest.mark.torchrec, pytest.mark.slow]

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = 50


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
