"""How a client proves who it is, and checks who the server is."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from ps_core import limits
from ps_core.errors import InvalidInputError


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


def read_token(path: str | Path) -> str:
    return _read(path).decode("utf-8-sig", errors="replace").strip()


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """TLS is on if `tls` is set or any PEM file is named. Without `ca`, it trusts public roots."""

    token: str | None = field(default=None, repr=False)
    tls: bool = False
    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None
    server_name: str | None = None
    """The name to expect in the servers' certificates, if it is not the host in their addresses."""

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise InvalidInputError("mutual TLS needs both cert and key (PS_TLS_CERT, PS_TLS_KEY)")
        token = self.token or ""
        if not (token.isascii() and token.isprintable() and len(token) <= limits.TOKEN_LENGTH):
            raise InvalidInputError(
                f"a token is one line of at most {limits.TOKEN_LENGTH} printable ASCII characters; "
                "check PS_TOKEN(_FILE)"
            )

    @staticmethod
    def from_env() -> "Credentials":
        """From PS_TOKEN or PS_TOKEN_FILE, PS_TLS, and PS_TLS_CA, _CERT, _KEY and _SERVER_NAME."""
        token = os.environ.get("PS_TOKEN", "")
        if not token and (path := os.environ.get("PS_TOKEN_FILE")):
            token = read_token(path)
        return Credentials(
            token=token.strip() or None,
            tls=env_flag("PS_TLS"),
            ca=os.environ.get("PS_TLS_CA"),
            cert=os.environ.get("PS_TLS_CERT"),
            key=os.environ.get("PS_TLS_KEY"),
            server_name=os.environ.get("PS_TLS_SERVER_NAME"),
        )


def channel_credentials(credentials: Credentials) -> grpc.ChannelCredentials | None:
    files = (credentials.ca, credentials.key, credentials.cert)
    if not credentials.tls and not any(files):
        return None
    return grpc.ssl_channel_credentials(*(_read(path) if path else None for path in files))
