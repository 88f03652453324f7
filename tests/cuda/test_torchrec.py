"""TorchRec on one GPU: its pipelines with their streams, and its kernels."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import trainer_hooks
from tests.support.gpu import lag

pytest.importorskip("torchrec")
from tests.support import pipelines
from tests.support.recsys import dense_optimizer, flush_and_compare

SMALL_CACHE = {"cache_load_factor": 0.1}


@pytest.mark.parametrize("kernel", ["fused", "fused_uvm_caching"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("TrainPipelineBase", {}),
        ("TrainPipelineSparseDist", {}),
        ("TrainPipelineFusedSparseDist", {}),
        ("TrainPipelineFusedSparseDist", {"emb_lookup_stream": "new"}),
        ("TrainPipelineSemiSync", {"start_batch": 3}),
    ],
)
def test_a_batch_is_one_step_and_every_read_is_exact(default_group, to, name, options, kernel):
    pipelines.check_exact(to, name, default_group, options, kernel, lag, **SMALL_CACHE)


def test_a_cache_that_is_filled_on_another_stream_is_read_exactly(default_group, to):
    name, kernel = "PrefetchTrainPipelineSparseDist", "fused_uvm_caching"
    pipelines.check_exact(
        to, name, default_group, {}, kernel, lag, prefetch_pipeline=True, **SMALL_CACHE
    )


@pytest.mark.parametrize("kernel", ["fused", "fused_uvm", "fused_uvm_caching"])
def test_a_checkpoint_that_is_loaded_in_place_is_sent(default_group, to, tmp_path, kernel):
    model, data = pipelines.build(default_group, kernel), pipelines.batches()
    optimizer = dense_optimizer(model)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    with trainer_hooks.attach(model, **to) as stream:
        for _ in range(3):
            model(next(data).to(default_group))[0].backward()
            optimizer.step()
        flush_and_compare(stream, model)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        flush_and_compare(stream, model)


def test_a_compiled_model_streams(default_group, to):
    model, data = pipelines.build(default_group), pipelines.batches()
    compiled = torch.compile(model, backend="aot_eager")
    with trainer_hooks.attach(model, **to) as stream:
        stream.flush()
        for _ in range(3):
            compiled(next(data).to(default_group))[0].backward()
        assert stream.step == 3
        flush_and_compare(stream, model)
