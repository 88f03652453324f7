"""Bearer tokens, and what each may do. No message here or elsewhere ever shows a token."""

import hashlib
import hmac
import re
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from fnmatch import fnmatchcase

from ps_core import limits
from ps_core.errors import AccessDeniedError, InvalidInputError, UnauthenticatedError

_MIN_LENGTH = 16
# The models come before the token, so that a line which is cut short never grants more of them.
_ENTRY = re.compile(
    r"(?P<role>read|write|admin) \s* (?: \( (?P<models>[^()]*) \) )? \s* : \s*"
    rf"(?P<token> (?:(?!,)[!-~]){{{_MIN_LENGTH},{limits.TOKEN_LENGTH}}} ) \s* (?: ,[\s,]* | $ )",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_ALL_MODELS = "*"


class Role(IntEnum):
    """Each role may do all that the ones before it may."""

    READ = 1
    WRITE = 2
    ADMIN = 3


@dataclass(frozen=True)
class Rights:
    """What one token may do."""

    grants: frozenset[tuple[Role, str]]
    """Each is a role, and a shell pattern of the models for which the token has that role."""

    @property
    def highest_role(self) -> Role:
        return max(role for role, _ in self.grants)

    def require(self, needed: Role) -> None:
        """Raise unless the token has this role for some model."""
        if self.highest_role < needed:
            raise AccessDeniedError(
                f"this call needs the {needed.name.lower()} role, and the token has "
                f"{self.highest_role.name.lower()}"
            )

    def covers(self, needed: Role, model: str) -> bool:
        return any(role >= needed and fnmatchcase(model, pattern) for role, pattern in self.grants)

    def covers_all(self, needed: Role) -> bool:
        return any(role >= needed and pattern == _ALL_MODELS for role, pattern in self.grants)


class Tokens:
    def __init__(self, text: str, source: str) -> None:
        """Read entries of `ROLE:TOKEN` or `ROLE(MODEL, ...):TOKEN`, one a line or with commas
        between. `#` starts a comment line. A token that has several entries gets all their rights.
        """
        grants: defaultdict[str, set[tuple[Role, str]]] = defaultdict(set)
        for number, line in enumerate(text.splitlines(), 1):
            rest = line.strip().lstrip(", ")
            while rest and not rest.startswith("#"):
                if not (entry := _ENTRY.match(rest)) or not all(patterns := _patterns(entry)):
                    raise InvalidInputError(
                        f"line {number} of {source} is not ROLE:TOKEN or ROLE(MODEL, ...):TOKEN, "
                        f"with read, write or admin and a token of {_MIN_LENGTH} to "
                        f"{limits.TOKEN_LENGTH} ASCII characters without spaces"
                    )
                grants[entry["token"]] |= {(Role[entry["role"].upper()], p) for p in patterns}
                rest = rest[entry.end() :]
        rights = {token: Rights(frozenset(granted)) for token, granted in grants.items()}
        unlimited = [token for token in rights if rights[token].covers_all(Role.READ)]
        if not unlimited:
            raise InvalidInputError(
                f"{source} holds no token for all models, which shards need for calling each "
                "other; add a line such as read:TOKEN"
            )
        self.for_peers = min(unlimited, key=lambda token: rights[token].highest_role)
        """The token with which this shard calls other shards: the first of the weakest role."""
        self._rights = [(_digest(token), each) for token, each in rights.items()]

    def find(self, authorization: str) -> Rights | None:
        """The rights of the token in an `authorization` header, or None if it is unknown."""
        scheme, _, token = authorization.partition(" ")
        # Digests are all of one length, and all are compared, so the time taken tells nothing.
        given = _digest(token if scheme.lower() == "bearer" else "")
        found = [rights for digest, rights in self._rights if hmac.compare_digest(given, digest)]
        return found[0] if found else None

    def authorize(self, authorization: str, needed: Role) -> Rights:
        """Raise unless the token has this role for some model."""
        if not (rights := self.find(authorization)):
            raise UnauthenticatedError(
                "the token is missing or unknown to the server; set PS_TOKEN or PS_TOKEN_FILE"
            )
        rights.require(needed)
        return rights


def _patterns(entry: re.Match[str]) -> list[str]:
    models = _ALL_MODELS if entry["models"] is None else entry["models"]
    return [pattern.strip() for pattern in models.split(",")]


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
