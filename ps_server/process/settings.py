"""A server's settings, checked before anything is bound or touched."""

import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path

from ps_core.errors import InvalidInputError
from ps_server.engine.engine import EngineOptions
from ps_server.rpc.secrets import Secrets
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
    secrets: Secrets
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
