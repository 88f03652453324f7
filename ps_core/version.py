"""The `--version` option, which every command has."""

from importlib.metadata import version
from typing import Annotated

import typer


def _print_version(context: typer.Context, asked: bool) -> None:
    if asked:
        print(context.find_root().info_name, version("raw-embedding-streaming"))
        raise typer.Exit


VersionOption = Annotated[
    bool,
    typer.Option(
        "--version",
        callback=_print_version,
        is_eager=True,
        allow_from_autoenv=False,  # a variable such as PS_SERVER_VERSION must not stop a server
        help="Print the version and exit.",
    ),
]
