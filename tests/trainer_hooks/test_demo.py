import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from ps_client import Client
from tests.support.servers import ServerProcess, free_port
from trainer_hooks import demo
from trainer_hooks.demo import training


@pytest.fixture
def run_demo(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["ps-demo", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as ended:
            demo.main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.mark.slow
def test_the_demo_learns_without_torchrec_and_leaves_its_rows_for_a_server(tmp_path):
    script = "import sys; sys.modules['torchrec'] = None; import trainer_hooks.demo as d; d.main()"
    command = [sys.executable, "-c", script, "--steps", "60"]
    out = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", out)]
    assert losses[-1] < losses[0] - 0.05
    assert ": 0 differing rows" in out
    *_, table, row_id = shlex.split(next(line for line in out.splitlines() if " get " in line))
    server = ServerProcess(tmp_path / "ps-demo-data" / "server")
    try:
        server.start()
        with Client(server.address) as client:
            assert client.get(table, [int(row_id)]).found.all()
    finally:
        server.kill()


@pytest.mark.parametrize(
    ("name", "delimiter"),
    [("criteo_kaggle_train_10k.tsv", "\t"), ("criteo_kaggle_header_2k.csv", ",")],
)
@pytest.mark.slow
def test_real_criteo_files_end_with_no_differing_row(
    run_demo, client, criteo_data, name, delimiter
):
    path = criteo_data / name
    code, out, _ = run_demo("--data", path, "--address", client.address, "--model", client.model)
    lines = path.read_text().splitlines()[delimiter == "," :]
    rows = len({pair for line in lines for pair in enumerate(line.split(delimiter)[-26:])})
    assert code == 0
    assert f"Read {rows:,} rows back over gRPC: 0 differing rows" in out


def test_a_changed_a_missing_and_an_extra_row_fail_the_demo(run_demo, client, monkeypatch):
    train = training.train

    def train_and_tamper(tables, *arguments):
        train(tables, *arguments)
        tables.stream.close()
        first, second = next(client.scan("t_cat_0")).ids[:2]
        with client.writer() as writer:
            writer.put("t_cat_0", [first, -5], np.zeros((2, 16), np.float32))
            writer.delete("t_cat_0", [second])

    monkeypatch.setattr(training, "train", train_and_tamper)
    code, out, _ = run_demo("--steps", 2, "--address", client.address, "--model", client.model)
    assert code == 1
    assert ": 3 differing rows" in out


def test_a_bad_file_or_an_absent_server_is_one_line(run_demo, tmp_path):
    (tmp_path / "bad.tsv").write_text("1\t2\t3\n")
    for arguments, cause in [
        (["--data", "bad.tsv"], "line 1: found 3 cells"),
        (["--data", "absent.tsv"], "No such file"),
        (["--address", f"127.0.0.1:{free_port()}"], "cannot reach"),
    ]:
        code, _, err = run_demo(*arguments)
        assert (code, err.count("\n")) == (1, 1)
        assert cause in err
    assert not (tmp_path / "ps-demo-data").exists()
