"""The processes under test. A parent imports their code once and forks each, so a start is cheap.

A child runs on in the main thread of a whole interpreter, so it exits as a user's script would:
with exit handlers and a traceback, which a child of `multiprocessing` has not.
"""

import contextlib
import functools
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Client as connect
from multiprocessing.connection import Listener
from pathlib import Path

import numpy as np

from ps_core.id_map import IdMap
from ps_core.quantize import encode_rows
from tests.support.servers import importing_from

_ROOT = Path(__file__).parents[2]


class Parent:
    """Runs `module`, which must call `fork_on_request`. Its children end with it."""

    def __init__(self, module, folder: Path, cleanup: contextlib.ExitStack):
        self._folder, self._lock = folder, threading.Lock()
        with (folder / "parents.stderr").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=importing_from(_ROOT) | {"OMP_NUM_THREADS": "1"},
                text=True,
            )
        self._process = cleanup.enter_context(process)

    def ask(self, *request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            answer = self._process.stdout.readline()
        assert answer, (self._folder / "parents.stderr").read_text()
        return json.loads(answer)

    def fork(self, role, *arguments, name=None, log_path=None):
        """The child's stderr goes to the end of `log_path`, or of a file named after it."""
        log_path = log_path or self._folder / f"{name or role}.stderr"
        with Listener() as listener:
            pid = self.ask("fork", listener.address, str(log_path), role, *arguments)
            return Child(self, pid, listener.accept(), log_path)


class Child:
    """It answers requests in order, and is otherwise like a `Popen`."""

    def __init__(self, parent, pid, connection, log_path):
        self._parent, self.pid, self._connection = parent, pid, connection
        self._log_path, self._status, self._unanswered = log_path, None, 0

    def tell(self, *request):
        self._connection.send(request)
        self._unanswered += 1

    def answers_within(self, seconds):
        """Take its answers, and say whether it has given all without a pause of this length."""
        while self._unanswered and self._connection.poll(seconds):
            try:
                self._answer = self._connection.recv()
            except (EOFError, ConnectionError):
                raise AssertionError(f"it died: {self._log_path.read_text()[-3000:]}") from None
            self._unanswered -= 1
        return not self._unanswered

    def answer(self):
        """Its answer to the last request."""
        assert self.answers_within(180), f"it does not answer: see {self._log_path}"
        return self._answer

    def ask(self, *request):
        self.tell(*request)
        return self.answer()

    @functools.cached_property
    def stdout(self):
        """What it prints, if it is a program that takes no requests."""
        return os.fdopen(os.dup(self._connection.fileno()), "rb")

    def poll(self):
        if self._status is None:
            self._status = self._parent.ask("poll", self.pid)
        return self._status

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, f"it has not ended: see {self._log_path}"
            time.sleep(0.005)
        return self._status

    def send_signal(self, number):
        if self._status is None:  # until it is waited for, the id stays its own
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self.wait()
        self._connection.close()


def ask_all(children, *request):
    for child in children:
        child.tell(*request)
    return [child.answer() for child in children]


def fork_on_request(prepare=lambda role: None, **roles):
    """The parent's side. A role is a class whose methods the test calls, or a whole program."""
    IdMap().put(np.arange(64), np.arange(64))  # Numba takes long to load its first loops
    encode_rows(np.zeros((1, 1), np.float32), "int8")
    gc.freeze()  # or each child's collector would copy all the pages
    children = set()
    for line in sys.stdin:
        request, *arguments = json.loads(line)
        if request == "poll":
            ended, status = os.waitpid(*arguments, os.WNOHANG)
            children.discard(ended)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif answer := os.fork():
            children.add(answer)
        else:
            _play(roles, prepare, *arguments)
        print(json.dumps(answer), flush=True)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _play(roles, prepare, address, log_path, role, *arguments):
    harness = connect(address)
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 2)
    os.dup2(log if isinstance(roles[role], type) else harness.fileno(), 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    prepare(role)
    actor = roles[role](*arguments)
    while True:
        method, *arguments = harness.recv()
        harness.send(getattr(actor, method)(*arguments))


def in_background(work):
    """Run `work` on a thread of a child, and end the child if `work` returns or raises."""

    def run():
        try:
            work()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)

    threading.Thread(target=run, daemon=True).start()
