"""Calling another shard of the fleet, with this shard's own certificates and tokens."""

import ipaddress
import ssl
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import grpc

from ps_core import limits, wire
from ps_server.rpc.secrets import Secrets, Tls
from ps_server.state.membership import Membership

Metadata = tuple[tuple[str, str], ...]


def open_peer(
    secrets: Secrets, membership: Membership, index: int
) -> tuple[grpc.aio.Channel, Metadata]:
    """A channel to shard `index`, which the caller must close, and the metadata for its calls.

    The calls have at least the read role, for all models. Open a new channel for each attempt,
    because a channel keeps the certificates and the peer's IP address that it started with.
    """
    metadata: Metadata = ((wire.SHARD_KEY, f"{index}/{len(membership.placement)}"),)
    if tokens := secrets.tokens:
        metadata += (("authorization", f"Bearer {tokens.for_peers}"),)
    options: list[tuple[str, Any]] = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    address = membership.addresses[index]
    if (tls := secrets.tls) is None:
        return grpc.aio.insecure_channel(address, options), metadata
    if name := _shared_name(tls.chain, membership.addresses[membership.index]):
        options.append(("grpc.ssl_target_name_override", name))
    identity = (tls.key, tls.chain) if tls.client_ca else ()
    credentials = grpc.ssl_channel_credentials(_trusted(tls), *identity)
    return grpc.aio.secure_channel(address, credentials, options), metadata


def _trusted(tls: Tls) -> bytes:
    """`--tls-peer-ca`, or else the shard's own chain, its clients' authority and the system's."""
    if tls.peer_ca:
        return tls.peer_ca
    system = ssl.get_default_verify_paths().cafile
    return b"\n".join([tls.chain, tls.client_ca, Path(system).read_bytes() if system else b""])


def _shared_name(chain: bytes, own_address: str) -> str | None:
    """The name to expect of peers if certificates do not name the hosts in `--fleet`, else None.

    Such a fleet's clients set PS_TLS_SERVER_NAME, to a name that every shard's certificate has.
    """
    from cryptography import x509  # which a lone server never needs

    host = own_address.rpartition(":")[0].strip("[]").lower()
    leaf = x509.load_pem_x509_certificates(chain)[0]
    try:
        listed = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return None
    names = listed.get_values_for_type(x509.DNSName)
    try:
        is_named = ipaddress.ip_address(host) in listed.get_values_for_type(x509.IPAddress)
    except ValueError:
        is_named = any(fnmatchcase(host, name.lower()) for name in names)
    if is_named or not names:
        return None
    return min(names, key=lambda name: name == "localhost").replace("*", "shard")
