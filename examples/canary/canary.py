"""Judges each new snapshot on held-out data, and promotes those that are no worse than the best."""

import time

import torch
from model import HELD_OUT, ClickModel

import serving_hooks
from ps_client import Client

TOLERANCE = 0.02

model, best, judged = ClickModel(), 0.69, None  # 0.69 is the loss of tossing a coin
with Client() as client, serving_hooks.follow(model, label="latest", name="canary") as replica:
    replica.wait_until_ready()
    while not replica.error:
        # No switch comes between the name, the loss and the promotion.
        with replica.paused(), torch.no_grad():
            if replica.snapshot != judged:
                judged, loss = replica.snapshot, model(HELD_OUT).item()
                good = loss <= best + TOLERANCE
                verdict = "promotes" if good else "holds back"
                print(f"{verdict} step {replica.step}, loss {loss:.3f}", flush=True)
                if good:
                    client.promote(judged, label="production")
                    best = min(best, loss)
        time.sleep(0.05)
    raise replica.error
