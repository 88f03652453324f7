"""Runs a server, train.py, canary.py and serve.py together, and kills the trainer once.

python examples/canary/run.py
"""

import os
import queue
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

KILL_AFTER_STEP = 300
LAST_STEP = 950
PATIENCE_SECONDS = 120

lines: queue.Queue[tuple[str, str]] = queue.Queue()


def start(cleanup: ExitStack, *arguments: str | Path) -> subprocess.Popen[str]:
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
    cleanup.callback(process.wait)
    cleanup.callback(process.kill)
    return process


def start_role(cleanup: ExitStack, role: str, script: str) -> subprocess.Popen[str]:
    process = start(cleanup, Path(__file__).with_name(script))

    def relay() -> None:
        for line in process.stdout:
            lines.put((role, line.rstrip()))
        if process.wait() > 0:
            lines.put((role, "has failed"))

    threading.Thread(target=relay, daemon=True).start()
    return process


with ExitStack() as cleanup:
    data = cleanup.enter_context(tempfile.TemporaryDirectory())
    server = start(cleanup, "-m", "ps_server", "--data-dir", data, "--port=0", "--lease-seconds=2")
    address = server.stdout.readline().removeprefix("listening on ").strip()
    if not address:
        sys.exit("run.py: ps-server did not start")
    os.environ.update(PS_ADDRESS=address, OMP_NUM_THREADS="1")
    start_role(cleanup, "production", "serve.py")
    start_role(cleanup, "canary", "canary.py")
    trainer, killed = start_role(cleanup, "trainer", "train.py"), False
    while True:
        try:
            role, line = lines.get(timeout=PATIENCE_SECONDS)
        except queue.Empty:
            sys.exit(f"run.py: nothing has happened for {PATIENCE_SECONDS} s")
        print(f"{role:10}  {line}", flush=True)
        if line == "has failed":
            sys.exit(1)
        step = int(line.split()[2].rstrip(",")) if role == "production" else 0
        if step == LAST_STEP:
            break
        if step >= KILL_AFTER_STEP and not killed:
            trainer.kill()
            print(f"{'trainer':10}  is killed with -9", flush=True)
            trainer, killed = start_role(cleanup, "trainer", "train.py"), True
