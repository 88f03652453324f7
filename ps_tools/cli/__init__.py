"""The `ps-inspect` command. `cli` lists its subcommands; each other module holds a few of them."""

from ps_tools.cli.app import app
from ps_tools.cli.signals import end_on_sigterm

__all__ = ["main"]


def main() -> None:
    end_on_sigterm()
    app(prog_name="ps-inspect")
