"""What every call passes through: the token's role, the shard asked for, and how errors leave."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from ps_core import framing, wire
from ps_core.errors import PSError, WrongShardError
from ps_server.engine.cold import storage_error
from ps_server.rpc.tokens import Role, Tokens
from ps_server.shard import Shard

logger = logging.getLogger(__name__)

ROLES = {
    "DescribeFleet": Role.READ,
    "ListTables": Role.READ,
    "GetEmbeddings": Role.READ,
    "Scan": Role.READ,
    "Digest": Role.READ,
    "ListChanges": Role.READ,
    "Subscribe": Role.READ,
    "ListSnapshots": Role.READ,
    "GetStats": Role.READ,
    "ServerReflectionInfo": Role.READ,
    "CreateTable": Role.WRITE,
    "Write": Role.WRITE,
    "SetEmbeddings": Role.WRITE,
    "DeleteEmbeddings": Role.WRITE,
    "CreateSnapshot": Role.WRITE,
    "ExpireSnapshot": Role.WRITE,
    "Promote": Role.ADMIN,
    "DropTable": Role.ADMIN,
    "DeleteSnapshot": Role.ADMIN,
    "Rollback": Role.ADMIN,
}
"""A method that is not listed needs ADMIN. Health checks alone are open to all."""

_HEALTH = "/grpc.health.v1.Health/"
_QUIET_SECONDS = 5.0
# A status message is metadata, which clients begin to reject at 8 KiB. Percent-encoding triples it.
_MESSAGE_BYTES = 2000


class Guard(grpc.ServerInterceptor):
    def __init__(self, tokens: Tokens | None) -> None:
        self._tokens = tokens
        self._logged_at: dict[tuple[str, str], float] = {}
        self.shard: Shard
        """Set before the server starts. The port is bound before the store is touched."""

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        handler = continuation(details)
        if handler is None or details.method.startswith(_HEALTH):
            return handler
        method = details.method.rpartition("/")[2]
        metadata = dict(details.invocation_metadata)
        kind = "_".join(
            "stream" if streaming else "unary"
            for streaming in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = getattr(handler, kind)

        def unary(request: Any, context: grpc.ServicerContext) -> Any:
            with self._guarded(method, metadata, context):
                return behaviour(request, context)

        def stream(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            with self._guarded(method, metadata, context):
                yield from behaviour(request, context)

        guarded = stream if handler.response_streaming else unary
        return handler._replace(response_serializer=framing.serialize, **{kind: guarded})

    @contextmanager
    def _guarded(
        self, method: str, metadata: dict[str, str], context: grpc.ServicerContext
    ) -> Iterator[None]:
        try:
            if self._tokens:
                needed = ROLES.get(method, Role.ADMIN)
                self._tokens.authorize(metadata.get("authorization", ""), needed)
            label = self.shard.fleet.label
            if metadata.get(wire.SHARD_KEY, label) != label:
                raise WrongShardError(
                    f"this is shard {label}, not {metadata[wire.SHARD_KEY][:16]!r}; "
                    "give all shards the same --fleet, and make a new client if it has changed"
                )
            yield
        except grpc.RpcError:
            raise  # the client went away
        except Exception as cause:
            if isinstance(cause, PSError):
                error = cause
            elif isinstance(cause, OSError):
                error = storage_error(cause)
            else:
                logger.exception("%s failed", method)
                error = PSError(f"the server failed ({type(cause).__name__}); see its log")
            self._report(method, error, context.peer())
            context.set_trailing_metadata(((wire.ERROR_KEY, type(error).__name__),))
            context.abort(grpc.StatusCode[error.status], _shortened(str(error)))

    def _report(self, method: str, error: PSError, peer: str) -> None:
        """Count each failure, but log one of a kind only now and then, since clients retry."""
        kind = type(error).__name__
        self.shard.errors[kind] += 1
        now = time.monotonic()
        if now - self._logged_at.get((method, kind), -_QUIET_SECONDS) >= _QUIET_SECONDS:
            self._logged_at[method, kind] = now
            logger.warning("refused %s from %s: %s", method, peer, error)


def _shortened(message: str) -> str:
    data = message.encode(errors="backslashreplace")
    return data[:_MESSAGE_BYTES].decode(errors="ignore") + "..." * (len(data) > _MESSAGE_BYTES)
