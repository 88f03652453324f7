"""Trains, takes a snapshot every 100 steps, and goes on from the last one after a restart."""

import time

import torch
from model import ClickModel, batch

import trainer_hooks

STEPS = 950
BAD_LOGS = range(550, 701)

model = ClickModel()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

with trainer_hooks.resume(model, optimizers=[optimizer], snapshot_every=100) as stream:
    print(f"starts at step {stream.step}", flush=True)
    for done in stream.steps(STEPS):
        step = done + 1
        clicks = batch(seed=step, size=512)
        if step in BAD_LOGS:  # a fault upstream logs every impression as a click
            clicks.labels[:] = 1
        if step == BAD_LOGS.start:
            print(f"reads corrupt labels from step {step} to {BAD_LOGS[-1]}", flush=True)
        optimizer.zero_grad()
        model(clicks).backward()
        optimizer.step()
        time.sleep(0.015)  # stands for the rest of a real model
    stream.snapshot("final")  # one that has a name is kept until it is deleted
print(f"ends at step {STEPS}", flush=True)
