"""Trains TorchRec's DLRM and streams it to ps-server. Two lines, marked below, do the streaming.

    ps-server --data-dir data &
    torchrun --standalone --nproc-per-node 2 examples/dlrm_train.py --data day_0.tsv

Without --data it trains on generated clicks. The server is at PS_ADDRESS, or the default port.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from dlrm_model import FEATURES, FULL_ROWS, SMALL_ROWS, build_dlrm, sparse_features
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim.optimizers import in_backward_optimizer_filter

import trainer_hooks
from ps_client import errors
from trainer_hooks.criteo import Clicks, generate_clicks, read_clicks


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, metavar="FILE", help="a Criteo file")
    parser.add_argument("--steps", type=int, default=200, metavar="N", help="default: 200")
    parser.add_argument("--batch-size", type=int, default=256, help="for each rank; default: 256")
    parser.add_argument("--ssd", type=Path, metavar="DIR", help="keep the tables on SSD")
    parser.add_argument("--full-size", action="store_true", help="178 M rows; needs --ssd")
    arguments = parser.parse_args()
    if arguments.full_size and not arguments.ssd:
        parser.error("--full-size takes 45 GB in memory; add --ssd DIR")
    if arguments.steps < 1 or arguments.batch_size < 1:
        parser.error("--steps and --batch-size must be positive")
    return arguments


def batches(data: Path | None, size: int) -> Iterator[Clicks]:
    """This rank's batches, without end. All have the same size, as TorchRec expects."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if data is None:
        yield from generate_clicks(size, seed=rank)
    while data is not None:
        full = (clicks for clicks in read_clicks(data, size) if len(clicks.labels) == size)
        too_short = True
        while len(one_for_each_rank := list(itertools.islice(full, ranks))) == ranks:
            too_short = False
            yield one_for_each_rank[rank]
        if too_short:
            sys.exit(f"{data} has fewer than {size * ranks} samples; lower --batch-size")


def shard_onto_ssd(rows: list[int], directory: Path, fused_params: dict) -> torch.nn.Module:
    model = build_dlrm(rows)
    kernels = {
        f"t_{feature}": trainer_hooks.Kernel(
            "ssd", directory=directory, cache_rows=min(count * dist.get_world_size(), 100_000)
        )
        for feature, count in zip(FEATURES, rows, strict=True)
    }
    sharders = trainer_hooks.kernel_sharders(kernels, fused_params=fused_params)
    plan = trainer_hooks.kernel_plan(model, sharders)
    model = DistributedModelParallel(model, sharders=sharders, plan=plan)
    for tables in trainer_hooks.ssd_modules(model):
        tables.reset()  # the dense layers start afresh, so an earlier run's rows must go
    return model


def main() -> None:
    arguments = parse_arguments()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    rows = FULL_ROWS if arguments.full_size else SMALL_ROWS

    trainer_hooks.install()  # Streaming, line 1.
    fused_params = {
        "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        "learning_rate": 0.02,
        "enable_raw_embedding_streaming": True,  # Streaming, line 2.
    }
    if arguments.ssd:
        model = shard_onto_ssd(rows, arguments.ssd, fused_params)
    else:
        sharder = EmbeddingBagCollectionSharder(fused_params=fused_params)
        model = DistributedModelParallel(build_dlrm(rows), sharders=[sharder])
    parameters = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    optimizer = torch.optim.Adam(parameters, lr=1e-3)

    clicks = itertools.islice(batches(arguments.data, arguments.batch_size), arguments.steps)
    for step, batch in enumerate(clicks, 1):
        ids = torch.as_tensor(batch.ids).T
        logits = model(torch.as_tensor(batch.dense), sparse_features(ids, rows)).squeeze(1)
        labels = torch.as_tensor(batch.labels)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step % 20 == 0 or step == arguments.steps):
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    # Optional, since the last rows go out at exit anyway: prove that the server has the model.
    with trainer_hooks.attach(model) as stream:
        result = stream.verify()
    print(f"rank {dist.get_rank()}: {result}", flush=True)
    dist.destroy_process_group()
    sys.exit(0 if result.ok else 1)


if __name__ == "__main__":
    try:
        main()
    except errors.PSError as error:
        sys.exit(f"dlrm_train: {error}")
