"""`secrets create`, `secrets renew` and `secrets rotate`, which work on files and call no shard.

Each imports `ps_tools.secrets` when it runs, so that other commands do not load `cryptography`.
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ps_tools.cli.invocation import Invocation

_Folder = Annotated[Path, Argument(metavar="FOLDER", show_default=False)]
_Hosts = Annotated[
    list[str] | None,
    Argument(metavar="HOST", help="A name by which clients reach a shard.", show_default=False),
]
_Days = Annotated[int, Option(min=1, max=1825, help="How long the certificates are good for.")]


def create(
    invocation: Invocation, folder: _Folder, hosts: _Hosts = None, days: _Days = 365
) -> None:
    """Make a private authority, certificates for these hosts, and a token for each role."""
    from ps_tools import secrets

    secrets.create(folder, hosts or (), days)
    _say(invocation, folder, f"Made the secrets. The certificates are good for {days} days.")


def renew(invocation: Invocation, folder: _Folder, hosts: _Hosts = None, days: _Days = 365) -> None:
    """Renew the certificates, for the hosts that they had and any that are given."""
    from ps_tools import secrets

    text = f"Renewed the certificates for {days} days."
    if secrets.renew(folder, hosts or (), days):
        text += " The authority was extended too, so give the new ca.crt to every client."
    _say(invocation, folder, text)


def rotate(invocation: Invocation, folder: _Folder) -> None:
    """Give each role a new token. The old token works until the next rotation."""
    from ps_tools import secrets

    if secrets.rotate_tokens(folder):
        text = "Rotated the tokens. The old tokens work until the next rotation."
    else:
        text = "Added the next tokens. Once every shard has the file `tokens`, run this again."
    _say(invocation, folder, text)


def _say(invocation: Invocation, folder: Path, text: str) -> None:
    invocation.answer({"folder": str(folder), "message": text}, text)
