"""The entry point, which turns the garbage collector off before the many imports."""

import gc
import signal


def main() -> None:
    gc.disable()  # the daemon runs it by the clock
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the daemon takes it as a call to reload
    from ps_server.process import cli

    cli.main()


if __name__ == "__main__":
    main()
