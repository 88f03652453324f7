"""Last things: running code as the process exits, and knowing whether it ends well."""

import multiprocessing.util
import sys
from collections.abc import Callable


def at_exit(callback: Callable[[], None]) -> Callable[[], None]:
    """Run `callback` when this process exits, newest first. The result cancels that.

    Unlike `atexit`, this works in a `multiprocessing` child, and never fires in a forked one.
    """
    return multiprocessing.util.Finalize(None, callback, exitpriority=100).cancel


def is_failing() -> bool:
    """Whether an exception is on its way up or has ended the program, perhaps in mid-step."""
    return hasattr(sys, "last_value") or not isinstance(sys.exception(), SystemExit | None)
