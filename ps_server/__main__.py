"""The entry point, which keeps the collector out of the many imports."""

import gc


def main() -> None:
    gc.disable()  # the daemon runs it by the clock
    from ps_server.process import cli

    cli.main()


if __name__ == "__main__":
    main()
