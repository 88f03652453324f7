"""A server's settings, checked before anything is bound or touched."""

import ipaddress
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from ps_core.errors import InvalidInputError
from ps_server.engine.engine import EngineOptions
from ps_server.rpc.tokens import Tokens
from ps_server.state.membership import Membership


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    data_dir: Path
    engine: EngineOptions
    membership: Membership
    lease_seconds: float
    max_writers: int
    max_subscribers: int
    max_connections: int
    tls: grpc.ServerCredentials | None
    tokens: Tokens | None
    metrics_port: int | None
    health_port: int | None


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InvalidInputError(f"cannot resolve --host {host!r}; give an address") from None
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def _read(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidInputError(f"cannot read {flag} {str(path)!r}: {error.strerror}") from None


def load_tokens(path: Path | None, text: str) -> Tokens | None:
    if path and text:
        raise InvalidInputError("give --token-file or PS_SERVER_TOKENS, not both")
    if path:
        return Tokens(_read(path, "--token-file").decode("utf-8-sig", "replace"), repr(str(path)))
    return Tokens(text, "PS_SERVER_TOKENS") if text else None


def load_tls(
    cert: Path | None, key: Path | None, client_ca: Path | None
) -> grpc.ServerCredentials | None:
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise InvalidInputError("TLS needs both --tls-cert and --tls-key")
    pair = (_read(key, "--tls-key"), _read(cert, "--tls-cert"))
    authority = _read(client_ca, "--tls-client-ca") if client_ca else None
    try:  # gRPC would only say that it cannot bind the port
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert, key, password="")
        if client_ca:
            context.load_verify_locations(client_ca)
    except ssl.SSLError as error:
        raise InvalidInputError(
            f"the TLS files must be PEM, and the key unencrypted and the certificate's: {error}"
        ) from None
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=bool(authority))
