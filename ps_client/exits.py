"""Running callbacks as the process exits or gets SIGTERM, and telling how it is ending."""

import ctypes
import logging
import multiprocessing.util
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

logger = logging.getLogger(__name__)

_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""What people and schedulers stop a job with."""
_OUR_PACKAGES = ("ps_client.", "trainer_hooks.")
_MAIN_THREAD_SECONDS = 1.0
"""How long a SIGTERM waits for the main thread to come to a place where it may flush."""
_SPARE_SECONDS = 3.0

_callbacks: dict[multiprocessing.util.Finalize, None] = {}
_watch: "_SignalWatch | None" = None
_putting_off: Callable[[], bool] = bool
_allowances: dict[object, float] = {}
_advanced_at = 0.0
_postponements: dict[object, float] = {}


def at_exit(callback: Callable[[], None]) -> Callable[[], None]:
    """Run `callback` when this process exits, newest first. The result cancels that.

    Unlike `atexit`, this works in a `multiprocessing` child, and never fires in a forked one.
    """
    once = multiprocessing.util.Finalize(None, callback, exitpriority=100)
    _callbacks[once] = None

    def cancel() -> None:
        once.cancel()
        _callbacks.pop(once, None)

    return cancel


def is_failing() -> bool:
    """True if an exception or a SIGTERM is ending the program, perhaps in the middle of a step."""
    # A prompt keeps its last error too, but goes on.
    uncaught = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    preempted = _watch is not None and _watch.preempted
    return uncaught or preempted or not isinstance(sys.exception(), SystemExit | None)


def signalled_since(moment: float) -> bool:
    """Whether a signal to stop has come since this `time.monotonic()`, whoever handles it."""
    return _watch is not None and _watch.last_stop() >= moment


def note_progress() -> None:
    """Work that a last flush would wait for has got further, so SIGTERM's allowance begins anew."""
    global _advanced_at
    _advanced_at = time.monotonic()


def watch_signals(seconds: float) -> Callable[[], None]:
    """Have SIGTERM run the exit callbacks, and then end the process.

    It ends sooner if they make no progress for `seconds`. A handler that the program has set,
    before or after, is left to decide. The result undoes the call. Any thread may call either.
    """
    allowance = object()
    _allowances[allowance] = seconds
    _review_watch()

    def undo() -> None:
        _allowances.pop(allowance, None)
        _review_watch()

    return undo


def _review_watch() -> None:
    """Start or stop the watch, as the allowances say."""
    global _watch
    if threading.current_thread() is not threading.main_thread():
        # Only the main thread can set handlers, and on CUDA a backward pass ends on autograd's.
        ctypes.pythonapi.Py_AddPendingCall(_PENDING_REVIEW, None)
    elif _allowances:
        _watch = _watch or _SignalWatch()
    elif _watch and _watch.seconds_to_unwind is None and not (_watch.last_stop() or _putting_off()):
        watch, _watch = _watch, None
        watch.stop()


def _pending_review(_: object) -> int:
    """A pending call, which the main thread runs as soon as it is back in Python."""
    _review_watch()
    return 0


_PENDING_REVIEW = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_pending_review)


def postpone_sigterm(seconds: float) -> Callable[[], None]:
    """Let the program go on for up to `seconds` after SIGTERM, to reach `end_by_sigterm`.

    The result undoes the call, and a SIGTERM that has come then takes its usual course.
    """
    postponement = object()
    _postponements[postponement] = seconds

    def undo() -> None:
        _postponements.pop(postponement, None)

    return undo


def sigterm_has_come() -> bool:
    """Whether SIGTERM has come, and is ours to act on."""
    return _watch is not None and _watch.terminated


def end_by_sigterm() -> NoReturn:
    """Run the exit callbacks, and end the process as SIGTERM does."""
    if _watch is None or _watch.finishing.acquire(blocking=False):
        _postponements.clear()
        _finish()
    while True:  # another thread is running the callbacks, and will end the process
        time.sleep(1)


def unwind_on_sigterm(seconds: float) -> None:
    """Have SIGTERM raise KeyboardInterrupt, so that a command cleans up as it does on Ctrl-C.

    The process is ended after `seconds` if it is stuck, as in writing to a pipe that nobody reads.
    """
    global _watch
    _watch = _watch or _SignalWatch()
    _watch.seconds_to_unwind = seconds


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off the handlers of signals to stop, Ctrl-C among them, until the block ends."""
    global _putting_off
    if threading.current_thread() is not threading.main_thread() or _putting_off():
        yield
        return
    handlers = {n: handler for n in _STOPS if callable(handler := signal.getsignal(n))}
    missed: list[int] | None = []

    def put_off(number: int, frame: FrameType | None) -> None:
        if missed is None:  # an interrupt came while the handlers were being put back
            handlers[signal.Signals(number)](number, frame)
        else:
            missed.append(number)

    try:
        for number in handlers:
            signal.signal(number, put_off)
        _putting_off = lambda: missed is not None  # noqa: E731
        yield
    finally:
        came, missed = missed or [], None
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for late in dict.fromkeys(came):
            signal.raise_signal(late)


class _SignalWatch:
    """Python runs a handler only on the main thread, which may be stuck in a collective for good.

    So a thread hears of signals too, through the wakeup descriptor, and ends the process in time.
    """

    def __init__(self) -> None:
        self.seconds_to_unwind: float | None = None
        """If set, SIGTERM raises KeyboardInterrupt instead of running the callbacks."""
        self.preempted = False
        """The callbacks run beside a main thread that may still be changing things."""
        self._heard_at = 0.0
        self.terminated = False
        self.finishing = threading.Lock()  # taken for good, by the thread that runs the callbacks
        self._heard, self._told = socket.socketpair()
        self._told.setblocking(False)
        if (theirs := signal.set_wakeup_fd(self._told.fileno())) != -1:
            signal.set_wakeup_fd(theirs)  # an event loop's
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        self._thread = threading.Thread(target=self._listen, name="ps-signals", daemon=True)
        self._thread.start()

    def last_stop(self) -> float:
        with suppress(BlockingIOError):  # the thread may not have had its turn yet
            if set(self._heard.recv(64, socket.MSG_PEEK | socket.MSG_DONTWAIT)) & set(_STOPS):
                return time.monotonic()
        return self._heard_at

    def stop(self) -> None:
        self.let_go()
        self._thread.join()
        self._heard.close()

    def let_go(self) -> None:
        if self._is_in_charge():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (theirs := signal.set_wakeup_fd(-1)) != self._told.fileno():
            signal.set_wakeup_fd(theirs)
        self._told.close()

    def _is_in_charge(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._on_sigterm)

    def _listen(self) -> None:
        while number := self._heard.recv(1, socket.MSG_PEEK):
            if number[0] in _STOPS:
                self._heard_at = time.monotonic()
            self._heard.recv(1)
            if number[0] == signal.SIGTERM and (self.terminated or self._is_in_charge()):
                self._end_in_time()

    def _end_in_time(self) -> None:
        self.terminated = True
        if self.seconds_to_unwind is not None:
            self._wake_main_thread(self.seconds_to_unwind)
            time.sleep(self.seconds_to_unwind if self.finishing.locked() else 0)
            os._exit(128 + signal.SIGINT)
        heard_at = time.monotonic()
        while time.monotonic() < heard_at + max(_postponements.copy().values(), default=0):
            time.sleep(0.02)
        _postponements.clear()
        allowed = max(_allowances.copy().values(), default=0) + _SPARE_SECONDS
        self._wake_main_thread(_MAIN_THREAD_SECONDS)
        ended = threading.Event()  # never set if the main thread flushes, which ends the process
        if self.finishing.acquire(blocking=False):
            self.preempted = True
            helper = threading.Thread(
                target=_run_callbacks, args=(ended,), name="ps-last-flush", daemon=True
            )
            helper.start()
        note_progress()
        while not ended.wait(_advanced_at + allowed - time.monotonic()):
            if time.monotonic() >= _advanced_at + allowed:
                logger.error(
                    "SIGTERM: the last flush stalled for %g s, so changes are unsent", allowed
                )
                break
        os._exit(128 + signal.SIGTERM)

    def _wake_main_thread(self, seconds: float) -> None:
        """The main thread sleeps on if the system has handed the signal to another thread."""
        deadline = time.monotonic() + seconds
        while not self.finishing.locked() and time.monotonic() < deadline:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            time.sleep(0.005)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        if not self._is_in_charge():  # a later handler passes the signal on, but has the say
            return
        self._heard_at = time.monotonic()
        if not self.terminated:
            self.terminated = True
            self._told.send(bytes([number]))  # in case the wakeup descriptor is another's
        if self.seconds_to_unwind is not None:
            if self.finishing.acquire(blocking=False):
                raise KeyboardInterrupt
            return
        if self.preempted:
            self._thread.join()  # which ends the process
        # Our own code may hold what the flush needs. The thread sends the signal again.
        if not (_postponements or _is_ours(frame)) and self.finishing.acquire(blocking=False):
            _finish()


def _finish() -> NoReturn:
    try:
        _run_callbacks()
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        os._exit(128 + signal.SIGTERM)  # a container's first process ignores the signal


def _is_ours(frame: FrameType | None) -> bool:
    """Whether the frame is inside a call to one of our packages."""
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_OUR_PACKAGES):
            return True
        frame = frame.f_back
    return False


def _run_callbacks(ended: threading.Event | None = None) -> None:
    for once in reversed(_callbacks.copy()):
        try:
            once()
        except Exception:
            logger.exception("closing after SIGTERM failed")
    if ended:
        ended.set()


_before_fork = threading.local()


def _block_sigterm() -> None:
    """Until a child has let go of the wakeup descriptor, its SIGTERM would end the parent."""
    _before_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _before_fork.mask)


def _forget_in_child() -> None:
    global _watch
    _allowances.clear()
    _postponements.clear()
    if _watch is not None:
        _watch.let_go()
        _watch = None
    _unblock_sigterm()


os.register_at_fork(
    before=_block_sigterm, after_in_parent=_unblock_sigterm, after_in_child=_forget_in_child
)
