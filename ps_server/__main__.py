"""The entry point, which has the collector wait until the many imports are done."""

import gc


def main() -> None:
    gc.disable()  # `serve` turns it on again
    from ps_server.process import cli

    cli.main()


if __name__ == "__main__":
    main()
