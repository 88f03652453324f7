"""The options for a second fleet that takes other credentials than the first."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from ps_client import Credentials

ToFile = Annotated[
    Path | None, Option(rich_help_panel="If the destination takes other credentials")
]


def destination_credentials(
    token_file: Path | None, ca: Path | None, cert: Path | None, key: Path | None
) -> Credentials:
    """The environment's credentials, overridden by the `--to-*` options that were given."""
    credentials = Credentials.from_env()
    if token_file:
        credentials = replace(credentials, token=None, token_file=token_file)
    if ca:
        credentials = replace(credentials, ca=ca, server_name=None)
    if cert or key:
        credentials = replace(credentials, cert=cert, key=key)
    return credentials
