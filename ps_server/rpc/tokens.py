"""Bearer tokens and their roles. No message here or elsewhere ever shows a token."""

import hashlib
import hmac
from enum import IntEnum

from ps_core import limits
from ps_core.errors import AccessDeniedError, InvalidInputError, UnauthenticatedError

_MIN_LENGTH = 16


class Role(IntEnum):
    """Each role may do all that the ones before it may."""

    READ = 1
    WRITE = 2
    ADMIN = 3


class Tokens:
    def __init__(self, text: str, source: str) -> None:
        """Read `ROLE:TOKEN` entries, one a line or with commas between. `#` starts a comment."""
        self._roles: list[tuple[bytes, Role]] = []
        for number, line in enumerate(text.splitlines(), 1):
            if line.lstrip().startswith("#"):
                continue
            for entry in filter(None, map(str.strip, line.split(","))):
                role, _, token = (part.strip() for part in entry.partition(":"))
                plain = token.isascii() and token.isprintable() and " " not in token
                fits = _MIN_LENGTH <= len(token) <= limits.TOKEN_LENGTH
                if role.upper() not in Role.__members__ or not fits or not plain:
                    raise InvalidInputError(
                        f"line {number} of {source} is not ROLE:TOKEN, with read, write or admin "
                        f"and then {_MIN_LENGTH} to {limits.TOKEN_LENGTH} ASCII characters "
                        "without spaces"
                    )
                self._roles.append((_digest(token), Role[role.upper()]))
        if not self._roles:
            raise InvalidInputError(f"{source} holds no token; add a line such as admin:TOKEN")

    def authorize(self, authorization: str, needed: Role) -> None:
        scheme, _, token = authorization.partition(" ")
        # Digests are all of one length, and all are compared, so the time taken tells nothing.
        given = _digest(token if scheme.lower() == "bearer" else "")
        role = max(role * hmac.compare_digest(given, digest) for digest, role in self._roles)
        if not role:
            raise UnauthenticatedError(
                "the token is missing or unknown to the server; set PS_TOKEN or PS_TOKEN_FILE"
            )
        if role < needed:
            raise AccessDeniedError(
                f"this call needs the {needed.name.lower()} role, and the token has "
                f"{Role(role).name.lower()}"
            )


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
