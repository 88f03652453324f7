"""How a client proves who it is, and checks who the server is."""

import contextlib
import functools
import ipaddress
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from ps_core import limits
from ps_core.errors import InvalidInputError

_REREAD_SECONDS = 1.0


def env_flag(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise InvalidInputError(f"{name} must be 1 or 0, not {value!r}")
    return value in ("1", "true", "yes", "on")


def _read(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidInputError(f"cannot read {str(path)!r}: {error.strerror}") from None


def _pem(path: str | Path) -> bytes:
    # For an empty key gRPC would end the process, and for an empty authority trust public roots.
    if not (data := _read(path)):
        raise InvalidInputError(f"cannot read {str(path)!r}: it is empty")
    return data


def _checked(token: str) -> str:
    if not (token.isascii() and token.isprintable() and len(token) <= limits.TOKEN_LENGTH):
        raise InvalidInputError(
            f"a token is one line of at most {limits.TOKEN_LENGTH} printable ASCII characters; "
            "check PS_TOKEN(_FILE)"
        )
    return token


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """TLS is on if `tls` is set or any PEM file is named. Without `ca`, it trusts public roots.

    Files may be replaced while a client runs. It reads the PEM files for each new connection, and
    `token_file` at most once a second.
    """

    token: str | None = field(default=None, repr=False)
    token_file: str | Path | None = None
    """Holds the token, if `token` is not given."""
    tls: bool = False
    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None
    server_name: str | None = None
    """The name to expect in the servers' certificates, if it is not the host in their addresses."""
    insecure: bool = False
    """Send the token without TLS even to an address that is not loopback."""

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise InvalidInputError("mutual TLS needs both cert and key (PS_TLS_CERT, PS_TLS_KEY)")
        _checked(self.token or "")

    @staticmethod
    def from_env() -> "Credentials":
        """From PS_TOKEN, PS_TOKEN_FILE, PS_INSECURE, PS_TLS, and PS_TLS_CA, _CERT, _KEY and
        _SERVER_NAME."""
        return Credentials(
            token=os.environ.get("PS_TOKEN", "").strip() or None,
            token_file=os.environ.get("PS_TOKEN_FILE") or None,
            tls=env_flag("PS_TLS"),
            ca=os.environ.get("PS_TLS_CA"),
            cert=os.environ.get("PS_TLS_CERT"),
            key=os.environ.get("PS_TLS_KEY"),
            server_name=os.environ.get("PS_TLS_SERVER_NAME"),
            insecure=env_flag("PS_INSECURE"),
        )


def _uses_tls(credentials: Credentials) -> bool:
    return bool(credentials.tls or credentials.ca or credentials.cert)


def channel_credentials(credentials: Credentials) -> grpc.ChannelCredentials | None:
    """None without TLS. Raises if any file cannot be read, the token's included."""
    _token_file(credentials)
    if not _uses_tls(credentials):
        return None
    files = (credentials.ca, credentials.key, credentials.cert)
    return grpc.ssl_channel_credentials(*(_pem(path) if path else None for path in files))


def is_loopback(address: str) -> bool:
    """Judges HOST:PORT by its spelling alone, since what a name resolves to may change."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class _TokenFile:
    """Any thread may use it. A race costs one more read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.accepted_by: set[str] = set()
        """The addresses of the servers that have accepted a token from this file."""
        self._token, self._read_at = self._load(), time.monotonic()

    def _load(self) -> str:
        return _checked(_read(self.path).decode("utf-8-sig", "replace").strip())

    def current(self) -> str:
        """While the file is missing or empty, as it may be in a rotation, the last token stays."""
        if time.monotonic() - self._read_at >= _REREAD_SECONDS:
            self.refresh()
        return self._token

    def refresh(self) -> None:
        self._read_at = time.monotonic()
        with contextlib.suppress(InvalidInputError, OSError):
            if self.path.is_file():  # a pipe, as from `<(command)`, can be read only once
                self._token = self._load() or self._token


_open_token_file = functools.lru_cache(256)(_TokenFile)


def _token_file(credentials: Credentials) -> _TokenFile | None:
    """All clients of a process share one reader of each file."""
    if credentials.token or not credentials.token_file:
        return None
    return _open_token_file(Path(credentials.token_file).absolute())


class Bearer:
    """The token that a client shows to one server."""

    def __init__(self, credentials: Credentials, address: str) -> None:
        """Raises if the token would cross a network in the clear, unless that is allowed."""
        self._token, self._file = credentials.token, _token_file(credentials)
        self._address = address
        is_safe = _uses_tls(credentials) or credentials.insecure or is_loopback(address)
        if (self._token or self._file) and not is_safe:
            raise InvalidInputError(
                f"the token is not sent to {address} without TLS; set PS_TLS_CA or PS_TLS=1, or "
                "PS_INSECURE=1 if something else, such as a service mesh, encrypts the traffic"
            )
        if self._file:
            self._file.refresh()

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        token = self._file.current() if self._file else self._token
        return (("authorization", f"Bearer {token}"),) if token else ()

    def note_accepted(self) -> None:
        if self._file:
            self._file.accepted_by.add(self._address)

    @property
    def may_be_in_rotation(self) -> bool:
        """True if this server has accepted a token from the same file before.

        A refusal then means that one side has its new file and the other does not yet.
        """
        return self._file is not None and self._address in self._file.accepted_by
