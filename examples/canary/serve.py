"""Predicts without end, from whichever snapshot has the label `production`."""

import time

import torch
from model import HELD_OUT, ClickModel

import serving_hooks

model, shown = ClickModel(), None
with serving_hooks.follow(model, label="production", name="production") as replica:
    replica.wait_until_ready()
    while not replica.error:
        with replica.paused(), torch.no_grad():
            served = replica.step, model(HELD_OUT).item()
        if served != shown:  # a prediction from a mix of snapshots would show too
            print(f"serves step {served[0]}, loss {served[1]:.3f}", flush=True)
            shown = served
        time.sleep(0.05)
    raise replica.error
