"""A shard's certificates and tokens, which it reads again when their files change."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from ps_core.errors import InvalidInputError
from ps_server.rpc.tokens import Tokens

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_SETTLE_SECONDS = 0.25

_Contents = dict[str, bytes]
"""The bytes of some files, by the flags that name them."""


@dataclass(frozen=True)
class Tls:
    """PEM texts. An authority that was not given is empty."""

    chain: bytes
    key: bytes = field(repr=False)
    client_ca: bytes
    peer_ca: bytes

    def configuration(self) -> grpc.ServerCertificateConfiguration:
        pair = (self.key, self.chain)
        return grpc.ssl_server_certificate_configuration([pair], self.client_ca or None)


class _Files:
    """Files that must agree with each other, and so take effect together or not at all."""

    def __init__(self, what: str, paths: dict[str, Path], adopt: Callable[[_Contents], None]):
        self.what = what
        self._paths = paths
        self._adopt = adopt
        self._seen: _Contents | str = self.read()
        adopt(self._seen)

    def read(self) -> _Contents:
        contents = {}
        for flag, path in self._paths.items():
            try:
                contents[flag] = path.read_bytes()
            except OSError as error:
                raise InvalidInputError(
                    f"cannot read {flag} {str(path)!r}: {error.strerror}"
                ) from None
        return contents

    def _look(self) -> _Contents | str:
        """The contents, or why there are none.

        Contents are compared and times are not, since Kubernetes swaps a symbolic link further up.
        """
        try:
            if any(path.is_fifo() for path in self._paths.values()):
                return self._seen  # a pipe, as from `<(command)`, can be read only once
            return self.read()
        except (InvalidInputError, OSError) as error:
            return str(error)

    async def reload(self, *, asked: bool) -> None:
        """Adopt the files if they have changed and are sound. Otherwise the old contents stay."""
        found = await asyncio.to_thread(self._look)
        if found == self._seen and not asked:
            return
        await asyncio.sleep(_SETTLE_SECONDS)
        if found != await asyncio.to_thread(self._look):
            return  # they are still being written, and the next poll looks again
        self._seen = found
        try:
            if isinstance(found, str):
                raise InvalidInputError(found)
            await asyncio.to_thread(self._adopt, found)
        except InvalidInputError as error:
            logger.error("keeping the old %s: %s", self.what, error)
        else:
            logger.info("reloaded the %s", self.what)


class Secrets:
    """`tls` and `tokens` are replaced whole and never changed, so any thread may read them."""

    def __init__(
        self,
        *,
        cert: Path | None = None,
        key: Path | None = None,
        client_ca: Path | None = None,
        peer_ca: Path | None = None,
        token_file: Path | None = None,
        token_text: str = "",
    ) -> None:
        """Raises `InvalidInputError` if a file is missing or unsound."""
        self.tls: Tls | None = None
        self.tokens = Tokens(token_text, "PS_SERVER_TOKENS") if token_text else None
        self._files: list[_Files] = []
        if token_file and token_text:
            raise InvalidInputError("give --token-file or PS_SERVER_TOKENS, not both")
        if token_file:
            self._token_source = repr(str(token_file))
            self._files.append(_Files("tokens", {"--token-file": token_file}, self._adopt_tokens))
        if cert or key or client_ca or peer_ca:
            if not (cert and key):
                raise InvalidInputError("TLS needs both --tls-cert and --tls-key")
            self._pair = (cert, key)
            named = {"cert": cert, "key": key, "client-ca": client_ca, "peer-ca": peer_ca}
            paths = {f"--tls-{name}": path for name, path in named.items() if path}
            self._files.append(_Files("certificates", paths, self._adopt_tls))

    def _adopt_tokens(self, contents: _Contents) -> None:
        text = contents["--token-file"].decode("utf-8-sig", "replace")
        self.tokens = Tokens(text, self._token_source)

    def _adopt_tls(self, contents: _Contents) -> None:
        authorities = [contents.get(flag) for flag in ("--tls-client-ca", "--tls-peer-ca")]
        try:  # gRPC would only say that it cannot bind the port, or fail every handshake
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*self._pair, password="")
            for pem in authorities:
                if pem is not None:
                    context.load_verify_locations(cadata=pem.decode("ascii", "ignore"))
        except (OSError, ValueError) as error:
            raise InvalidInputError(
                f"the TLS files must be PEM, and the key unencrypted and the certificate's: {error}"
            ) from None
        client_ca, peer_ca = (pem or b"" for pem in authorities)
        self.tls = Tls(contents["--tls-cert"], contents["--tls-key"], client_ca, peer_ca)

    def server_credentials(self) -> grpc.ServerCredentials | None:
        """Credentials that give each new connection the newest certificate, or None without TLS."""
        if (served := self.tls) is None:
            return None

        def newer() -> grpc.ServerCertificateConfiguration | None:
            """gRPC calls this before each handshake."""
            nonlocal served
            if (tls := self.tls) is served or tls is None:
                return None
            served = tls
            return tls.configuration()

        mutual = bool(served.client_ca)
        return grpc.dynamic_ssl_server_credentials(served.configuration(), newer, mutual)  # type: ignore[arg-type]

    async def watch(self, asked: asyncio.Event) -> None:
        """Reload files that change, and all files whenever `asked` is set. This never returns."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asked.wait(), _POLL_SECONDS)
            was_asked = asked.is_set()
            asked.clear()
            if was_asked and not self._files:
                logger.info("there are no certificates or token files to reload")
            for files in self._files:
                await files.reload(asked=was_asked)
