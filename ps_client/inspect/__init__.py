"""The `ps-inspect` command. `cli` lists its subcommands; each other module holds a few of them."""

import signal

from ps_client.inspect.cli import app

__all__ = ["main"]


def main() -> None:
    # Unwind as on Ctrl-C, so that an export removes its draft and an import gives up its lease.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app(prog_name="ps-inspect")
