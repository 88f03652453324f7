"""The `ps-inspect` command. `app` lists its subcommands, and most other modules hold a few."""

from ps_client.exits import unwind_on_sigterm
from ps_tools.cli.app import app

__all__ = ["main"]


def main() -> None:
    unwind_on_sigterm(seconds=15)  # an export removes its draft, and an import gives up its lease
    app(prog_name="ps-inspect")
