"""Whole programs: torchrun, process exit, forking data loaders, and the example."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from torch.utils.data import DataLoader

import trainer_hooks
from tests.support.servers import free_port
from tests.support.state_dicts import assert_server_has

EXAMPLE = Path(__file__).parents[2] / "examples" / "dlrm_train.py"


@pytest.fixture
def launch(shared_server, model_name, tmp_path):
    def run(*arguments, ranks=None, succeeds=True, **variables):
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        done = subprocess.run(
            [sys.executable, *(torchrun if ranks else []), *map(str, arguments)],
            env={
                **os.environ,
                "LOCAL_RES_PORT": str(shared_server.port),
                "PS_MODEL": model_name,
                "GLOO_SOCKET_IFNAME": "lo",
                **variables,
            },
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=280,
        )
        assert (done.returncode == 0) == succeeds, done.stderr
        return done

    return run


@pytest.mark.torchrec
@pytest.mark.slow
def test_the_example_trains_on_criteo_and_the_server_has_the_model(launch, client, criteo_data):
    data = criteo_data / "criteo_kaggle_train_10k.tsv"
    done = launch(EXAMPLE, "--data", data, "--steps", 5, ranks=2)
    assert done.stdout.count("the server equals the trainer") == 2
    assert sum(table.kind == "embedding" for table in client.tables()) == 26
    assert (client.progress().step, client.progress().settled) == (5, True)


SCRIPT = """
    import os, pathlib, sys, torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    spec = (10, 4, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
    tbe = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [spec], learning_rate=1, table_names=[sys.argv[1]], enable_raw_embedding_streaming=True
    )
    for _ in range(3):
        tbe(torch.tensor([7]), torch.arange(2)).sum().backward()

    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":  # get further than the restart, then crash
        import trainer_hooks

        tbe(torch.tensor([6]), torch.arange(2)).sum().backward()
        trainer_hooks.attach(tbe).flush()
        pathlib.Path("first-run").write_text(trainer_hooks.attach(tbe).run)
        os._exit(1)
"""


@pytest.mark.torchrec
@pytest.mark.slow
@pytest.mark.thorough
def test_a_script_restarted_by_torchrun_is_a_new_run_and_needs_only_the_flag(
    launch, client, tmp_path
):
    (tmp_path / "train.py").write_text(dedent(SCRIPT))
    launch("--max-restarts=1", "-m", "trainer_hooks", "train.py", "user", ranks=1, PS_TAKEOVER="1")
    assert client.get("user", [6, 7]).rows.tolist() == [[0] * 4, [-3] * 4]
    progress = client.progress()
    assert (progress.step, progress.settled) == (3, True)  # which only the flush at exit can do
    assert progress.run != (tmp_path / "first-run").read_text()


UNFLAGGED = """
    import sys, torch
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False)
    table(torch.tensor([1])).sum().backward()
    torch.optim.SGD(table.parameters(), lr=1).step()
    sys.exit(sys.argv[1:] != ["--all"])
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_a_script_with_no_flag_streams_under_all_and_otherwise_says_so(launch, client, tmp_path):
    (tmp_path / "train.py").write_text(dedent(UNFLAGGED))
    done = launch("-m", "trainer_hooks", "train.py", "--all")  # which is the script's own
    assert "nothing was streamed" in done.stderr and "--all before the script" in done.stderr
    assert client.tables() == []
    assert launch("-m", "trainer_hooks", "--all", "train.py", "--all").stderr == ""
    assert client.get("weight", range(3)).rows[:, 0].tolist() == [0, -1, 0]


def test_a_missing_script_is_one_line(launch):
    done = launch("-m", "trainer_hooks", "absent.py", succeeds=False)
    assert (
        done.stderr
        == "trainer_hooks: there is no script 'absent.py'; give the path of a .py file\n"
    )


def test_importing_needs_no_torch_and_using_says_how_to_get_it(launch):
    code = "import sys; sys.modules['torch'] = None; import trainer_hooks as t; print(1); t.attach"
    done = launch("-c", code, succeeds=False)
    assert done.stdout == "1\n"
    assert "needs torch, which is not installed; pip install" in done.stderr


def test_streaming_a_plain_model_imports_neither_torchrec_nor_fbgemm(launch, client):
    code = """
        import sys, torch, trainer_hooks
        streamer = trainer_hooks.RawEmbeddingStreamer(["raw"], [0], [2], interval=600)
        streamer.stream([1], torch.ones(1, 2))
        trainer_hooks.attach(model := torch.nn.Embedding(3, 2)).flush()
        assert trainer_hooks.memory_report(model).total(kind="weights").ram == 24
        assert not {"torchrec", "fbgemm_gpu"} & set(sys.modules)
    """
    launch("-c", dedent(code))
    assert client.get("raw", [1]).rows.tolist() == [[1, 1]]  # sent at exit


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_streams_work_beside_a_data_loader_that_forks_every_epoch(shared_server, client):
    to = {"address": shared_server.address, "model_name": client.model, "every_steps": 1}
    model = torch.nn.Embedding(64, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(range(64), 8, shuffle=True, num_workers=2, multiprocessing_context="fork")
    with (
        trainer_hooks.attach(model, **to) as stream,
        trainer_hooks.RawEmbeddingStreamer(["raw"], [0], [64], **to) as streamer,
    ):
        for _ in range(6):
            for ids in loader:
                optimizer.zero_grad()
                model(ids).sum().backward()
                optimizer.step()
                streamer.stream(ids, model.weight[ids])
        assert stream.stats().errors == streamer.stats().errors == 0
    assert_server_has(client, model.state_dict())
    assert client.get("raw", range(64)).rows.tolist() == model.weight.tolist()
