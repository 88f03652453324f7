"""A throwaway certificate authority, with certificates for loopback and one token for each role."""

import datetime
import ipaddress
import secrets

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ps_client import Credentials


class Secrets:
    """Writes ca.pem, server.pem and .key, client.pem and .key, and tokens into a folder."""

    def __init__(self, folder, *host_names, loopback=True):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._hosts = [x509.DNSName(name) for name in ("localhost", *host_names)]
        self._hosts += [x509.IPAddress(ipaddress.ip_address("127.0.0.1"))] * loopback
        self._authority = ec.generate_private_key(ec.SECP256R1())
        self._issue("ca", self._authority)
        for name in ("server", "client"):
            self._issue(name, ec.generate_private_key(ec.SECP256R1()))
        self.tokens = {role: secrets.token_hex(16) for role in ("read", "write", "admin")}
        (folder / "tokens").write_text("".join(f"{r}:{t}\n" for r, t in self.tokens.items()))

    def _issue(self, name, key):
        def subject(common_name):
            return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])

        now = datetime.datetime.now(datetime.UTC)
        certificate = (
            x509.CertificateBuilder(subject("ca"), subject(name), key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(hours=1))
            .not_valid_after(now + datetime.timedelta(days=1))
            .add_extension(x509.BasicConstraints(ca=name == "ca", path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName(self._hosts), critical=False)
            .sign(self._authority, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (self.folder / f"{name}.pem").write_bytes(certificate.public_bytes(pem))
        (self.folder / f"{name}.key").write_bytes(key.private_bytes(pem, *plain))

    def server_flags(self, *, mutual=False):
        files = {"--tls-cert": "server.pem", "--tls-key": "server.key", "--token-file": "tokens"}
        if mutual:
            files["--tls-client-ca"] = "ca.pem"
        return [f"{flag}={self.folder / name}" for flag, name in files.items()]

    def credentials(self, role="admin", *, mutual=False):
        own = {"cert": self.folder / "client.pem", "key": self.folder / "client.key"}
        token = self.tokens.get(role)
        return Credentials(token=token, ca=self.folder / "ca.pem", **(own if mutual else {}))

    def environment(self, role="admin"):
        return {"PS_TOKEN": self.tokens[role], "PS_TLS_CA": str(self.folder / "ca.pem")}
