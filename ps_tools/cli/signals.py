"""Making sure that SIGTERM ends the command."""

import os
import signal
import threading
import time

_UNWIND_SECONDS = 15.0
_STATUS = 128 + signal.SIGINT


def end_on_sigterm() -> None:
    """Unwind as on Ctrl-C, so that an export removes its draft and an import gives up its lease.

    Python runs a handler only on the main thread, which sleeps on if the system hands the signal to
    another. So a thread of ours hears of it, wakes the main one, and ends the process if that is
    stuck, as in writing to a pipe that nobody reads.
    """
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGURG, lambda *_: None)  # which then only interrupts a wait
    main = threading.get_ident()

    def listen() -> None:
        while os.read(heard, 1)[0] != signal.SIGTERM:
            pass
        signal.pthread_kill(main, signal.SIGURG)
        time.sleep(_UNWIND_SECONDS)
        os._exit(_STATUS)

    threading.Thread(target=listen, name="ps-sigterm", daemon=True).start()
