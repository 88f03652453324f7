"""Runs functions on several gloo ranks over loopback.

    with RankPool(2) as pool:               # or the module-scoped fixtures made by `pool_fixture`
        results = pool.run(function, 1, x=2)   # function(1, x=2) on every rank, in rank order

A function must be at the top level of its module, and finds its rank with `dist.get_rank()`. The
ranks live on between calls, so they can keep state, and one launch serves many tests. If a call
fails on any rank, all are ended and the next call starts fresh ones.
"""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest

# Importing TorchRec takes many seconds. The fork server does it once, and ranks are forked from it.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",  # which the first optimizer would import
        "torch.distributed.checkpoint",
        "trainer_hooks.torchrec.adapter",
        "trainer_hooks.checkpoint.resume",
        "tests.support.warm_up",
    ]
)


class RankError(AssertionError):
    """A rank raised, died or did not answer."""


class RankPool:
    def __init__(self, size, timeout=240):
        self.size = size
        self._timeout = timeout
        self._processes = []
        self._pipes = []

    def run(self, function, *args, **kwargs):
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                _send(pipe, (function, args, kwargs))
            return self._collect()
        except BaseException:
            self.kill()
            raise

    def kill(self):
        """As by `kill -9`: nothing is flushed."""
        for process in self._processes:
            process.kill()
        self._join()

    def close(self):
        """Let the ranks exit normally."""
        for pipe in self._pipes:
            pipe.close()
        self._join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _start(self):
        self._directory = tempfile.TemporaryDirectory(prefix="ranks-")
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            arguments = (rank, self.size, self._directory.name, theirs)
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _collect(self):
        results = {}
        deadline = time.monotonic() + self._timeout
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                raise RankError(f"no answer from ranks {list(map(self._pipes.index, waiting))}")
            for pipe in ready:
                try:
                    failure, results[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = "it died"
                if failure:
                    raise RankError(f"rank {self._pipes.index(pipe)}: {failure}")
        return [results[pipe] for pipe in self._pipes]

    def _join(self):
        for process in self._processes:
            process.join(self._timeout)
            process.kill()
        for pipe in self._pipes:
            pipe.close()
        if self._processes:
            self._directory.cleanup()
        self._processes, self._pipes = [], []


def pool_fixture(size):
    """For a test module: `two_ranks = pool_fixture(2)`."""

    @pytest.fixture(scope="module")
    def fixture():
        pool = RankPool(size)
        yield pool
        pool.kill()

    return fixture


def _send(pipe, message):
    # By value. `pipe.send` would share a tensor's memory, which ends with its process.
    pipe.send_bytes(pickle.dumps(message))


def _serve(rank, size, directory, pipe):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        GLOO_SOCKET_IFNAME="lo",
    )
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{directory}/store",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=180),
    )
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            _send(pipe, (None, function(*args, **kwargs)))
        except BaseException:  # pytest's own failures are no Exceptions
            _send(pipe, (traceback.format_exc(), None))
