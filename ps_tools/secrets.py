"""A folder of secrets for a fleet: a private authority, certificates, and a token for each role."""

import datetime
import ipaddress
import json
import re
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from ps_core.errors import ConflictError, InvalidInputError
from ps_core.files import write_durably

_ROLES = ("read", "write", "admin")
_AUTHORITY_LIFE = datetime.timedelta(days=3650)
_CLOCK_SKEW = datetime.timedelta(hours=1)
_HOST_NAME = re.compile(r"(\*\.)?[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_MOUNTED = ("ca.crt", "tls.crt", "tls.key", "tokens", "grafana.password")
"""Compose mounts these for users other than their owner. The folder's own mode keeps others out."""

_Key = ec.EllipticCurvePrivateKey


def create(folder: Path, hosts: Iterable[str], days: int) -> None:
    """Make the folder, which must not exist. The certificates are good for `days`."""
    names = _alternative_names(["localhost", "127.0.0.1", *hosts])
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        raise ConflictError(
            f"{str(folder)!r} exists, and secrets are never replaced; renew them, or name another"
        ) from None
    key = _new_key(folder / "ca.key")
    authority = _sign_authority(folder, _common_name("ps-server authority"), key)
    _sign_certificates(folder, authority, key, names, days)
    _write_tokens(folder, {role: [_new_token(), _new_token()] for role in _ROLES}, [])
    _write(folder / "grafana.password", secrets.token_hex(16) + "\n")


def renew(folder: Path, more_hosts: Iterable[str], days: int) -> bool:
    """Replace the certificates and their keys, keeping the host names and the authority.

    Returns True if the authority had under twice `days` left, and so was extended. It keeps its
    key, and clients can trust the old `ca.crt` until that expires.
    """
    more_names = _alternative_names(more_hosts)
    try:
        authority = x509.load_pem_x509_certificate((folder / "ca.crt").read_bytes())
        key = serialization.load_pem_private_key((folder / "ca.key").read_bytes(), None)
        old = x509.load_pem_x509_certificate((folder / "tls.crt").read_bytes())
        names = old.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        if not isinstance(key, _Key) or key.public_key() != authority.public_key():
            raise ValueError("ca.key is not the key of ca.crt")
    except (OSError, ValueError, TypeError, x509.ExtensionNotFound) as error:
        raise _foreign(folder, error) from None
    is_short = authority.not_valid_after_utc < _now() + 2 * datetime.timedelta(days)
    if is_short:
        authority = _sign_authority(folder, authority.subject, key)
    _sign_certificates(folder, authority, key, [*names, *more_names], days)
    return is_short


def rotate_tokens(folder: Path) -> bool:
    """Give each role its next token. Lines of `tokens` that were added by hand stay.

    Shards accept a role's current token, its next and its previous. So shards and clients may get
    the new files in any order. A token whose line was deleted is revoked, and never comes back.
    Returns False if some role had no next token. The missing tokens have then been added, and
    nothing else has changed.
    """
    try:
        lines = (folder / "tokens").read_text("utf-8-sig").splitlines()
        if (folder / "rotation.json").exists():
            old = json.loads((folder / "rotation.json").read_text())
        else:
            old = {role: [(folder / f"{role}.token").read_text().strip()] for role in _ROLES}
        ours = set(_token_lines(old))
    except (OSError, ValueError, LookupError) as error:
        raise _foreign(folder, error) from None
    listed = {line.strip() for line in lines}

    def unrevoked(role: str, position: int) -> str | None:
        token = old[role][position] if position < len(old[role]) else None
        return token if f"{role}:{token}" in listed else None

    is_staged, new = all(unrevoked(role, 1) for role in _ROLES), {}
    for role in _ROLES:
        current, following, previous = (unrevoked(role, position) for position in range(3))
        if is_staged:
            current, following, previous = following, None, current
        new[role] = [current or _new_token(), following or _new_token(), *filter(None, [previous])]
    _write_tokens(folder, new, [line for line in lines if line.strip() not in ours])
    return is_staged


def _foreign(folder: Path, error: Exception) -> InvalidInputError:
    return InvalidInputError(
        f"{str(folder)!r} is not as `ps-inspect secrets create` made it ({error}); check the path"
    )


def _new_token() -> str:
    return secrets.token_hex(32)


def _token_lines(tokens: dict[str, list[str]]) -> list[str]:
    return [f"{role}:{token}" for role in _ROLES for token in tokens[role]]


def _write_tokens(folder: Path, tokens: dict[str, list[str]], other_lines: list[str]) -> None:
    """`tokens` has each role's current token, then its next, and then its previous if any."""
    _write(folder / "tokens", "".join(f"{line}\n" for line in _token_lines(tokens) + other_lines))
    _write(folder / "rotation.json", json.dumps(tokens))
    for role in _ROLES:
        _write(folder / f"{role}.token", tokens[role][0] + "\n")


def _alternative_names(hosts: Iterable[str]) -> list[x509.GeneralName]:
    names: list[x509.GeneralName] = []
    for host in hosts:
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(host.strip("[]"))))
        except ValueError:
            if not _HOST_NAME.fullmatch(host):
                raise InvalidInputError(
                    f"{host!r} is not a host; give a name, a name that begins with '*.', or an IP "
                    "address, without a port"
                ) from None
            names.append(x509.DNSName(host.lower()))
    return names


def _sign_authority(folder: Path, name: x509.Name, key: _Key) -> x509.Certificate:
    authority = _draft(name, name, key, key, _AUTHORITY_LIFE).sign(key, hashes.SHA256())
    _write(folder / "ca.crt", _pem(authority))
    return authority


def _sign_certificates(
    folder: Path,
    authority: x509.Certificate,
    signer: _Key,
    names: list[x509.GeneralName],
    days: int,
) -> None:
    def draft(stem: str, subject: str, *uses: x509.ObjectIdentifier) -> x509.CertificateBuilder:
        key, life = _new_key(folder / f"{stem}.key"), datetime.timedelta(days)
        started = _draft(_common_name(subject), authority.subject, key, signer, life)
        return started.add_extension(x509.ExtendedKeyUsage(uses), critical=False)

    # A shard is also a client of its peers, and finds the authority to trust in its own chain.
    server = draft(
        "tls", "ps-server", ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH
    )
    server = server.add_extension(x509.SubjectAlternativeName(dict.fromkeys(names)), critical=False)
    _write(folder / "tls.crt", _pem(server.sign(signer, hashes.SHA256())) + _pem(authority))
    client = draft("client", "ps-client", ExtendedKeyUsageOID.CLIENT_AUTH)
    _write(folder / "client.crt", _pem(client.sign(signer, hashes.SHA256())))


def _draft(
    subject: x509.Name, issuer: x509.Name, key: _Key, signer: _Key, life: datetime.timedelta
) -> x509.CertificateBuilder:
    """An unsigned certificate, with the extensions that strict verifiers ask for."""
    is_authority = key is signer
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(_now() - _CLOCK_SKEW)
        .not_valid_after(_now() + life)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def _common_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def _new_key(path: Path) -> _Key:
    key = ec.generate_private_key(ec.SECP256R1())
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    _write(path, key.private_bytes(*form, serialization.NoEncryption()).decode())
    return key


def _write(path: Path, text: str) -> None:
    """Replace the file in one step. A file that exists keeps its mode and its owner."""
    draft = path.with_name(f"{path.name}.tmp")
    draft.touch(0o600)
    if path.exists():
        shutil.chown(draft, path.stat().st_uid, path.stat().st_gid)
        shutil.copymode(path, draft)
    elif path.name in _MOUNTED:
        draft.chmod(0o644)
    write_durably(path, text, draft)
