"""However a trainer ends, its last rows go out, and only a whole step is marked as settled."""

import signal

import pytest

from ps_client import Client

pytestmark = pytest.mark.slow

# After step n, every parameter is n. `at(point)` runs at the named points of step 5.
TRAINER = """
    import os, signal, sys, time, torch, trainer_hooks

    model = torch.nn.ModuleDict({"table": torch.nn.Embedding(4, 2), "top": torch.nn.Linear(2, 1)})
    model.register_buffer("batches", torch.zeros(1))
    for parameter in model.parameters():
        parameter.data.zero_()
    optimizers = [torch.optim.SGD(part.parameters(), lr=1) for part in model.values()]
    stream = trainer_hooks.attach(model, **{"interval": 600} | to)

    def terminate():
        os.kill(os.getpid(), signal.SIGTERM)

    def train(where=None, action=terminate, steps=5):
        for step in range(1, steps + 1):
            def at(point):
                if point == where and step == steps:
                    action()
            model.zero_grad()
            model.batches += 1
            loss = -sum(parameter.sum() for parameter in model.parameters())
            at("forward")
            loss.backward()
            at("gradients")
            optimizers[0].step()
            at("between optimizers")
            optimizers[1].step()
            at("end")
"""


@pytest.fixture
def fleet_client(shared_fleet, model_name):
    with Client(shared_fleet[0].address, model_name) as client:
        yield client


def assert_settled_at(client, step):
    assert (client.progress().step, client.progress().settled) == (step, True)
    for table in ("table", "top.weight", "batches"):
        assert (client.get(table, [0]).rows == step).all()


def test_sigterm_flushes_and_then_ends_the_process(program, to, client):
    ending = program.run(TRAINER, "train('end'); print('survived')", to=to)
    assert (ending.status, ending.output) == (-signal.SIGTERM, "")
    assert_settled_at(client, 5)


@pytest.mark.parametrize(
    ("where", "handler"),
    [
        ("forward", "signal.SIG_DFL"),
        ("gradients", "signal.SIG_DFL"),
        ("forward", "lambda *_: sys.exit(0)"),
        ("between optimizers", "lambda *_: sys.exit(0)"),
        ("between optimizers", "lambda *_: (stream.close(), sys.exit(0))"),
    ],
)
def test_sigterm_in_mid_step_sends_the_rows_but_does_not_settle(
    program, to, client, where, handler
):
    code = f"signal.signal(signal.SIGTERM, {handler}); train({where!r})"
    ending = program.run(TRAINER, code, to=to)
    assert ending.status == (-signal.SIGTERM if "DFL" in handler else 0)
    assert "not marked as settled" in ending.output
    assert (client.progress().step, client.progress().settled) == (4, False)
    assert (client.get("table", [0]).rows == 4 + (where == "between optimizers")).all()


@pytest.mark.parametrize("where", ["gradients", "between optimizers"])
def test_a_plain_exit_in_mid_step_does_not_settle(program, to, client, where):
    assert program.run(TRAINER, f"train({where!r}, sys.exit)", to=to).status == 0
    assert not client.progress().settled


def test_sigterm_between_the_optimizers_of_the_first_step_does_not_settle(program, to, client):
    program.run(TRAINER, "train('between optimizers', steps=1)", to=to)
    assert not client.progress().settled


@pytest.mark.parametrize("chains", [False, True])
def test_a_handler_set_in_mid_run_decides_when_training_ends(program, to, client, chains):
    code = """
        stream.flush()
        earlier = signal.signal(signal.SIGTERM, lambda *given: chains and earlier(*given))
        train("gradients")
        print("survived")
    """
    ending = program.run(TRAINER, code, to=to, chains=chains)
    assert (ending.status, ending.output) == (0, "survived\n")
    assert_settled_at(client, 5)


def test_sigterm_ends_a_process_whose_main_thread_is_stuck_outside_python(program, to, client):
    code = """
        import ctypes, threading
        train()
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        threading.Timer(0.5, terminate).start()
        libc.pthread_mutex_lock(mutex)  # as in a collective whose peer has gone
    """
    assert program.run(TRAINER, code, to=to).status == 128 + signal.SIGTERM
    assert (client.get("table", [0]).rows == 5).all()


def test_sigterm_does_not_wait_for_a_dead_server(program, server):
    to = {"address": server.address, "exit_timeout": 0.3}
    server.kill()
    ending = program.run(TRAINER, "train('end')", to=to)
    assert ending.status == -signal.SIGTERM
    assert "unsent" in ending.output


def test_sigterm_waits_past_its_allowance_while_rows_are_acknowledged(program, to, client):
    code = """
        import os, signal, torch, trainer_hooks
        from ps_client import exits
        exits._SPARE_SECONDS = 0
        model = torch.nn.Embedding(300, 16)  # for 3 s, in batches of 0.1 s
        trainer_hooks.attach(model, **to, exit_timeout=1.5, max_bytes_per_second=8000)
        model(torch.tensor([1])).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        os.kill(os.getpid(), signal.SIGTERM)
    """
    assert program.run(code, to=to).status == -signal.SIGTERM
    assert (client.progress().step, client.progress().settled) == (1, True)


def test_sigterm_flushes_a_job_whose_backward_passes_end_on_another_thread(program, to, client):
    """As they do on CUDA."""
    code = """
        import threading
        worker = threading.Thread(target=train)
        worker.start(), worker.join()
        terminate()
    """
    assert program.run(TRAINER, code, to=to).status == -signal.SIGTERM
    assert_settled_at(client, 5)


def test_a_short_job_on_a_fleet_that_simply_ends_delivers_its_rows(program, fleet_client):
    to = {"address": fleet_client.address, "model_name": fleet_client.model}
    ending = program.run(TRAINER, "train()", to=to)
    assert (ending.status, ending.output) == (0, "")
    assert_settled_at(fleet_client, 5)


def test_a_job_on_a_fleet_that_simply_ends_delivers_its_last_snapshot(program, fleet_client):
    code = """
        for name in ("named", None):
            train(steps=2)
            future = stream.async_snapshot(name)
            name and future.result()
        future.add_done_callback(lambda _: print(future.result().progress.step))
    """
    to = {"address": fleet_client.address, "model_name": fleet_client.model}
    ending = program.run(TRAINER, code, to=to)
    assert (ending.status, ending.output) == (0, "4\n")
    assert [each.progress.step for each in fleet_client.snapshots() if each.whole] == [2, 4]


def test_terminating_a_forked_worker_leaves_the_trainer_alone(program, to, client):
    code = """
        import multiprocessing
        stream.flush()
        for _ in range(5):
            worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            worker.start()
            worker.terminate()
            worker.join()
            assert worker.exitcode == -signal.SIGTERM
        train()
    """
    assert program.run(TRAINER, code, to=to).status == 0
    assert_settled_at(client, 5)


def test_closing_gives_sigterm_back(program, to):
    code = "train(); stream.close(); assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL"
    assert program.run(TRAINER, code, to=to).status == 0


def test_an_earlier_error_at_a_prompt_is_no_failed_run(program, to, client):
    code = """
        import code
        lines = iter(["1 / 0", "train()", "sys.exit()"])
        code.interact(readfunc=lambda prompt: next(lines), local=globals())
    """
    assert "ZeroDivisionError" in program.run(TRAINER, code, to=to).output
    assert_settled_at(client, 5)


def test_a_job_that_is_preempted_twice_goes_on_from_its_last_snapshot(program, to):
    code = """
        import os, signal, torch, trainer_hooks
        model, data = torch.nn.Embedding(4, 2), torch.nn.Linear(1, 1)
        stream = trainer_hooks.resume(model, stateful={"data": data}, snapshot_every=100, **to)
        print(stream.step, flush=True)
        for _ in range(3):
            model(torch.tensor([1])).sum().backward()
            torch.optim.SGD(model.parameters()).step()
            if stream.step == 2:
                stream.async_snapshot().result()
        os.kill(os.getpid(), signal.SIGTERM)
    """
    starts = [program.run(code, to=to).output.split()[-1] for _ in range(3)]
    assert starts == ["0", "2", "2"]


def test_an_uncaught_error_does_not_settle(program, to, client):
    assert program.run(TRAINER, "train(); 1 / 0", to=to).status == 1
    assert not client.progress().settled


def test_sigterm_closes_ssd_tables_so_that_they_open_again(program, to, client, tmp_path):
    code = """
        import os, signal, torch, trainer_hooks
        table = trainer_hooks.SSDTable("user", 4, 4, init_range=(0, 0))
        bags = trainer_hooks.SSDEmbeddingBags(
            [table], folder, learning_rate=1, enable_raw_embedding_streaming=True, **to
        )
        for row in range(bags.step, bags.step + 10):
            bags(torch.tensor([row]), torch.arange(2)).sum().backward()
        os.kill(os.getpid(), signal.SIGTERM)
    """
    for _ in range(2):
        ending = program.run(code, to=to, folder=str(tmp_path))
        assert ending.status == -signal.SIGTERM, ending.output
    assert (client.progress().step, client.progress().settled) == (20, True)
    assert (client.get("user", range(20)).rows == -1).all()
