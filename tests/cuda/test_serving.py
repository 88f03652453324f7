"""Replicas whose model is on a GPU."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import serving_hooks
import trainer_hooks
from tests.support.gpu import lag
from tests.support.servers import wait_until


def test_an_int8_replica_serves_the_trainers_rows(client):
    pytest.importorskip("torchrec")
    from tests.support import inference

    state = inference.dlrm().state_dict()
    model = inference.quantized(inference.dlrm("cuda").cuda())
    _, features = inference.every_row()
    with client.writer() as writer:
        inference.publish(writer, state, 1)
        with serving_hooks.follow(model, client.address, model_name=client.model) as replica:
            replica.wait_for_step(1)
            inference.change_rows(writer, state, 2, deletes=1)
            replica.wait_for_step(2)
    with torch.no_grad():
        served = model.sparse_arch(features.to(torch.device("cuda"))).cpu()
    for position, (table, count) in enumerate(inference.ROWS.items()):
        rows = state[f"{inference.table_name(table)}.weight"]
        one_level = float(rows.max() - rows.min()) / 255
        torch.testing.assert_close(served[:count, position], rows, rtol=0, atol=one_level)


class Gap(nn.Module):
    """Reads one tensor, keeps the GPU busy, and then reads another."""

    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.zeros(4))
        self.register_buffer("second", torch.zeros(4))

    def forward(self):
        first = self.first.clone()
        lag(5)
        return torch.stack((first, self.second))


def captured(model):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model()
    return graph, output


@pytest.mark.parametrize("when", ["before follow", "while updates flow"])
def test_each_replay_of_a_graph_sees_one_snapshot(to, client, when):
    source, model, done = Gap(), Gap().cuda(), threading.Event()

    def publish():
        with trainer_hooks.attach(source, **to) as stream:
            for step in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
                source.first.fill_(step), source.second.fill_(step)
                stream.set_step(step)
                stream.async_snapshot().result(60)

    model()
    if when == "before follow":
        graph, output = captured(model)
    with ThreadPoolExecutor(1) as thread:
        publishing, seen = thread.submit(publish), set()
        try:
            wait_until(client.snapshots)
            with serving_hooks.follow(model, **to, label="latest") as replica:
                replica.wait_for_step(1)
                if when == "while updates flow":
                    graph, output = captured(model)
                while len(seen) < 10:
                    assert not publishing.done() and replica.error is None
                    graph.replay()
                    (value,) = set(output.flatten().tolist())
                    seen.add(value)
        finally:
            done.set()
