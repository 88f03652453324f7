"""A trainer and two replicas for release 0.2.0 to run. Each line of stdin makes ten more steps.

It prints the weights and the replicas' counts of full copies as JSON, once both replicas have them.
"""

import json
import sys

import torch
from torch import nn

import serving_hooks
import trainer_hooks


def build():
    return nn.Sequential(nn.EmbeddingBag(300, 8, sparse=True), nn.Linear(8, 1))


torch.manual_seed(0)
model, served = build(), [build(), build()]
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
stream = trainer_hooks.resume(model, optimizers=[optimizer], snapshot_every=10)
replicas = [serving_hooks.follow(served[0]), serving_hooks.follow(served[1], label="latest")]
for _ in sys.stdin:
    for step in range(stream.step, stream.step + 10):
        ids = torch.randint(300, (16, 3), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(ids) - 1).square().mean().backward()
        optimizer.step()
    stream.flush()
    for replica, copy in zip(replicas, served, strict=True):
        replica.wait_for_step(stream.step, 120)
        torch.testing.assert_close(copy.state_dict(), model.state_dict(), rtol=0, atol=0)
    rows = dict(enumerate(model[0].weight.tolist()))
    copies = [replica.stats().table_copies for replica in replicas]
    print(json.dumps({"rows": rows, "copies": copies}), flush=True)
for each in (*replicas, stream):
    each.close()
