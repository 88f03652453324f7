"""A TorchRec job with all that `resume` must bring back. As a script, it dies at random moments."""

import os
import random
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import trainer_hooks
from tests.support import recsys


class Batches:
    def __init__(self):
        self.position = 0

    def draw(self):
        self.position += 1
        return recsys.batch(self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class ShardedJob:
    def __init__(
        self, sharding="row_wise", kernel="fused", order=("step", "decay", "zero"), seed=0
    ):
        self.order = order
        torch.manual_seed(seed)
        model = recsys.Model()
        model.top = nn.Sequential(nn.Dropout(0.3), model.top)
        self.model = recsys.shard(model, sharding, kernel, recsys.ROWWISE_ADAGRAD)
        torch.manual_seed(seed + 1 + dist.get_rank())
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        adam = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adam(parameters, 0.01))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, adam])
        self.decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.95)
        self.batches = Batches()

    def resume(self, **options):
        stateful = {"data": self.batches, "decay": self.decay}
        return trainer_hooks.resume(
            self.model, optimizers=[self.optimizer], stateful=stateful, **options
        )

    def step(self):
        self.model(self.batches.draw()).backward()
        calls = {"step": self.optimizer.step, "zero": self.optimizer.zero_grad}
        for name in self.order:
            calls.get(name, self.decay.step)()

    def state(self):
        return recsys.whole(self.model.state_dict())


def main(folder, steps, kills):
    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    store = f"file://{folder}/store-{attempt}"
    dist.init_process_group("gloo", store, timedelta(seconds=100), world_size=2, rank=rank)
    job, chance = ShardedJob(), random.Random(attempt)
    victim, delay, lives_for = chance.randrange(2), chance.random() / 20, chance.randrange(3, 15)
    dies = attempt < kills and rank == victim
    killer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
    if dies and attempt % 3 == 2:  # in the midst of resuming
        killer.start()
    with job.resume(snapshot_every=3, keep_snapshots=2, takeover=True, interval=0.02) as stream:
        if rank == 0:
            with (folder / "starts").open("a") as starts:
                print(stream.step, file=starts)
        for done in range(steps - stream.step):
            if dies and done == lives_for and not killer.ident:
                killer.start()
            if stream.step == 2 and not attempt:  # so that, however busy the machine, one is whole
                stream.async_snapshot().result()
            job.step()
            time.sleep(0.02)
        stream.snapshot("end")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
