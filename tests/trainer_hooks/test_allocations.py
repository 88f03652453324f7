import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from ps_core.errors import InvalidInputError
from trainer_hooks import SSDEmbeddingBags, SSDTable, attribute_allocations

MIB = 1 << 20


def test_a_cpu_trace_is_sorted_by_what_made_each_allocation(tmp_path):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, with_stack=True) as trace:
        bags = SSDEmbeddingBags([SSDTable("user", 64, 32 * 1024)], tmp_path)  # 8 MiB
        layer = torch.nn.Linear(512, 512, bias=False)  # 1 MiB, and as much for its gradient
        optimizer = torch.optim.Adam(layer.parameters())  # 2 MiB
        inputs = torch.ones(1536, 512)  # 3 MiB, and as much for the output
        output = layer(inputs)
        output.sum().backward()
        optimizer.step()
    bags.close()
    result = attribute_allocations(trace)
    assert {category: round(size / MIB) for category, size in result.live.items()} == {
        "EMBEDDING": 8,
        "parameter": 1,
        "backward": 1,
        "optimizer": 2,
        "activation": 3,
        "other": 3,
    }
    assert result.allocated["optimizer"] > result.live["optimizer"]


DISTRIBUTED = "/site-packages/torchrec/distributed/"
FBGEMM = "/site-packages/fbgemm_gpu/split_table_batched_embeddings_ops_training"
FUNCTIONS = """_init_dmp _shard_modules_impl _create_shard_module shard apply_2d_emb_sharding
_create_lookups create_lookup _create_embedding_kernel init_parameters _init_fbgemm_regroup
_apply_split _apply_cache_state"""
FILES = "embedding_lookup embeddingbag batched_embedding_kernel embedding_sharding sharding/rw"


def test_a_cuda_snapshot_is_sorted_by_the_same_rules():
    outer = ("forward", DISTRIBUTED + "model_parallel.py")
    cases = [
        *(("EMBEDDING", [(name, "train.py"), outer]) for name in FUNCTIONS.split()),
        *(("EMBEDDING", [outer, ("forward", f"{DISTRIBUTED}{n}.py")]) for n in FILES.split()),
        ("EMBEDDING", [("forward", FBGEMM + ".py")]),
        ("EMBEDDING", [("make_params", FBGEMM + "_common.py")]),
        ("EMBEDDING", [("_load", "/app/trainer_hooks/ssd/cache.py")]),
        ("EMBEDDING", [("_inputs", "/app/trainer_hooks/torchrec/custom_kernel.py")]),
        ("activation", [("forward", "/site-packages/torch/nn/modules/linear.py"), outer]),
        ("activation", [("forward", "/app/embeddingbag.py")]),
        ("backward", [("forward", "train.py"), ("backward", "/site-packages/torch/_tensor.py")]),
        ("optimizer", [("step", "/site-packages/torch/optim/adam.py")]),
        ("parameter", [("reset_parameters", "model.py")]),
        ("other", [("reshard_data", "train.py")]),
        ("other", []),
    ]
    for category, stack in cases:
        frames = [{"name": name, "filename": file, "line": 1} for name, file in stack]
        blocks = [
            {"state": "active_allocated", "size": 512, "requested_size": 100, "frames": frames},
            {"state": "inactive", "size": 512, "requested_size": 0, "frames": frames},
        ]
        trace = [
            {"action": a, "size": 100, "frames": frames}
            for a in ("alloc", "free_completed", "alloc")
        ]
        result = attribute_allocations({"segments": [{"blocks": blocks}], "device_traces": [trace]})
        assert (result.live[category], result.allocated[category]) == (100, 200), stack


def test_a_trace_without_stacks_is_refused():
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        torch.ones(100)
    with pytest.raises(InvalidInputError, match="with_stack=True"):
        attribute_allocations(trace)
    with pytest.raises(InvalidInputError, match="expected a torch"):
        attribute_allocations([])
