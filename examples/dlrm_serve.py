"""Serves an int8 DLRM that follows dlrm_train.py, and prints its held-out log loss as it learns.

Start these in any order:

    ps-server --data-dir data &
    python examples/dlrm_serve.py &
    torchrun --standalone --nproc-per-node 2 examples/dlrm_train.py --steps 300
"""

import argparse
import sys
import time

import torch
from dlrm_model import FEATURES, build_dlrm, sparse_features
from prometheus_client import start_http_server
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingEnv
from torchrec.inference.modules import quantize_embeddings

import serving_hooks
from ps_client import errors
from trainer_hooks.criteo import generate_clicks, read_clicks

SHARDS = 2
HELD_OUT = 2048
HELD_OUT_SEED = 1_000_000  # the trainer's ranks use other seeds


def build_model() -> torch.nn.Module:
    """Stock TorchRec inference: nothing here knows that the model will be updated."""
    model = quantize_embeddings(build_dlrm(), torch.qint8, inplace=True)
    sharders = [QuantEmbeddingBagCollectionSharder()]
    table_wise = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["quant"])
    planner = EmbeddingShardingPlanner(
        Topology(world_size=SHARDS, compute_device="cpu"),
        constraints={f"t_{feature}": table_wise for feature in FEATURES},
    )
    set_propogate_device(True)  # or TorchRec moves each shard's input to a GPU
    return DistributedModelParallel(
        model,
        env=ShardingEnv.from_local(world_size=SHARDS, rank=0),
        device=torch.device("cpu"),
        plan=planner.plan(model, sharders),
        sharders=sharders,
        init_data_parallel=False,
    ).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", help="by default PS_ADDRESS")
    parser.add_argument("--data", help="a Criteo file that the trainer does not read")
    parser.add_argument("--until-step", type=int, help="exit once the model has this step")
    parser.add_argument("--every", type=float, default=2, help="seconds between evaluations")
    parser.add_argument("--metrics-port", type=int, help="serve Prometheus metrics on loopback")
    args = parser.parse_args()

    if args.data:
        clicks = next(read_clicks(args.data, HELD_OUT))
    else:
        clicks = next(generate_clicks(HELD_OUT, seed=HELD_OUT_SEED))
    model = build_model()
    dense, labels = torch.tensor(clicks.dense), torch.tensor(clicks.labels)
    sparse = sparse_features(torch.tensor(clicks.ids).T)

    @torch.no_grad()
    def log_loss() -> float:
        return binary_cross_entropy_with_logits(model(dense, sparse).flatten(), labels).item()

    guess = binary_cross_entropy(labels.mean().expand_as(labels), labels)
    print(f"always guessing the click rate scores {guess:.4f}")
    print(f"untrained  held-out log loss {log_loss():.4f}")
    if args.metrics_port:
        start_http_server(args.metrics_port, "127.0.0.1")

    with serving_hooks.follow(model, args.address) as replica:
        print("waiting for the trainer's first full send", flush=True)
        replica.wait_until_ready(timeout=3600)
        shown = None
        while not replica.error:
            stats = replica.stats()
            if (stats.step, stats.rows_applied) != shown:
                shown = stats.step, stats.rows_applied
                print(
                    f"step {stats.step}  held-out log loss {log_loss():.4f}  "
                    f"lag {stats.lag_seconds:.2f} s  rows applied {stats.rows_applied:,}",
                    flush=True,
                )
            if args.until_step is not None and (stats.step or 0) >= args.until_step:
                return
            time.sleep(args.every)
        raise replica.error


if __name__ == "__main__":
    try:
        main()
    except (errors.PSError, OSError) as error:
        sys.exit(f"dlrm_serve.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
