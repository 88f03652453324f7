"""What every call passes through: its token's rights, its bounds, and how its errors leave.

The token is checked before a byte of the request is taken in. Every method is therefore served as
if its requests were a stream, which on the wire makes no difference.
"""

import inspect
import logging
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, cast

import grpc
from google.protobuf.message import DecodeError

from ps_core import framing, limits, wire
from ps_core.errors import InvalidInputError, MovedError, PSError, WrongShardError
from ps_core.logs import Throttle
from ps_server.engine.errors import storage_error
from ps_server.rpc.access import AdmittedCall, check_here, fill_in_model
from ps_server.rpc.bounds import Budget, Context, Intake, Seats
from ps_server.rpc.secrets import Secrets
from ps_server.rpc.tokens import Role
from ps_server.shard import Shard

logger = logging.getLogger(__name__)

ROLES = {
    "DescribeFleet": Role.READ,
    "ListTables": Role.READ,
    "Lookup": Role.READ,
    "LookupStream": Role.READ,
    "GetEmbeddings": Role.READ,
    "Scan": Role.READ,
    "ScanTables": Role.READ,
    "Digest": Role.READ,
    "ListChanges": Role.READ,
    "Subscribe": Role.READ,
    "ListSnapshots": Role.READ,
    "LeaseSnapshot": Role.READ,
    "ListModels": Role.READ,
    "ListWatermarks": Role.READ,
    "GetStats": Role.READ,
    "DescribeResidence": Role.READ,
    "ServerReflectionInfo": Role.READ,
    "CreateTable": Role.WRITE,
    "Write": Role.WRITE,
    "SetEmbeddings": Role.WRITE,
    "DeleteEmbeddings": Role.WRITE,
    "CreateSnapshot": Role.WRITE,
    "ExpireSnapshot": Role.WRITE,
    "TagSnapshot": Role.WRITE,
    "Witness": Role.WRITE,
    "AcceptLoss": Role.ADMIN,
    "Retire": Role.ADMIN,
    "Promote": Role.ADMIN,
    "DropTable": Role.ADMIN,
    "DeleteSnapshot": Role.ADMIN,
    "Rollback": Role.ADMIN,
    "SetResidence": Role.ADMIN,
    "BeginCopy": Role.ADMIN,
    "CopyRows": Role.ADMIN,
    "EndCopy": Role.ADMIN,
    "CopyHistory": Role.ADMIN,
}
"""A method that is not listed needs ADMIN. Health checks alone are open to all."""
MODEL_FREE = {"DescribeFleet", "ListModels", "ServerReflectionInfo"}
"""Methods that need no model, and that a token for only some models may yet call.
Their answers name only the models that `access.may_see` lets through."""
_ABOUT_THE_SHARD = {"DescribeFleet", "ListWatermarks", "Witness", "Retire"}
"""Methods that are answered here even for a model that has moved."""

CALLS = 4096
"""The bound on open calls of a kind that has no flag of its own."""
_LOOKUP_STREAMS = 1024
_REQUEST_BYTES = 64 * limits.MIB
_HEALTH = "/grpc.health.v1.Health/"
_QUIET_SECONDS = 5.0
# A status message is metadata, which clients begin to reject at 8 KiB. Percent-encoding triples it.
_MESSAGE_BYTES = 2000


@dataclass(frozen=True)
class _Kind:
    """Calls that share their bounds, and so can hold up only each other."""

    seats: Seats
    intake: Intake


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, secrets: Secrets, max_writers: int, max_subscribers: int) -> None:
        self.shard: Shard
        """Set before the server starts. The port is bound before the data is touched."""
        self._secrets = secrets
        self._throttle = Throttle(_QUIET_SECONDS)
        self._handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}

        def kind(count: int, cure: str, at_a_time: int, patience: float) -> _Kind:
            return _Kind(Seats(count, cure), Intake(at_a_time, patience, Budget(_REQUEST_BYTES)))

        later = "try again later"
        single_writes = kind(CALLS, later, 2, 2)  # whose requests are rightly large
        self._others = kind(2 * CALLS, later, 32, 0.5)
        self._kinds = {
            "Write": kind(max_writers, "raise --max-writers", 128, 2),
            "Subscribe": kind(max_subscribers, "raise --max-subscribers", 128, 2),
            "ScanTables": kind(max_subscribers, "raise --max-subscribers", 128, 2),
            "LookupStream": kind(_LOOKUP_STREAMS, "use Lookup calls meanwhile", 32, 0.5),
            "SetEmbeddings": single_writes,
            "DeleteEmbeddings": single_writes,
            "CopyRows": single_writes,
            "Check": kind(CALLS, later, 4, 0.25),
            "Watch": kind(CALLS, later, 2, 0.25),
        }

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        if details.method not in self._handlers:
            handler = await continuation(details)
            if handler is None:
                return None
            self._handlers[details.method] = self._guarded(details.method, handler)
        return self._handlers[details.method]

    def _guarded(self, path: str, handler: Any) -> Any:
        method = path.rpartition("/")[2]
        kind = self._kinds.get(method, self._others)

        def check(request: Any, context: Context) -> None:
            if method not in _ABOUT_THE_SHARD:
                fill_in_model(request)
                check_here(self.shard, request, context)

        async def call(_: object, context: Context) -> Any:
            try:
                is_open = path.startswith(_HEALTH)
                admitted = context if is_open else self._admit(method, handler, context)
                with kind.seats.taken():
                    if not (is_open or method == "ListWatermarks"):
                        await self.shard.peers_asked.wait()
                    return await _serve(handler, kind.intake, admitted, check)
            except grpc.aio.AbortError:
                raise
            except grpc.aio.BaseError:
                return b""  # the client went away
            except Exception as cause:
                error = _as_ps_error(method, cause)
                self._report(method, error, context.peer())
                refusal = grpc.StatusCode[error.status], _shortened(str(error))
                trailers = [(wire.ERROR_KEY, type(error).__name__)]
                if isinstance(error, MovedError):
                    trailers.append((wire.MOVED_KEY, error.address))
                traceback.clear_frames(cause.__traceback__)  # or a cycle would keep the request
            return await context.abort(*refusal, tuple(trailers))

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(call, None, framing.serialize)
        return grpc.stream_unary_rpc_method_handler(call, None, framing.serialize)

    def _admit(self, method: str, handler: Any, context: Context) -> Context:
        """Returns the context through which the method must read and write."""
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        if self._secrets.tokens:
            parse = None if method in MODEL_FREE else handler.request_deserializer
            token, role = metadata.get("authorization", ""), ROLES.get(method, Role.ADMIN)
            call = AdmittedCall(
                context, self._secrets, token, role, parse, is_stream=handler.request_streaming
            )
            context = cast(Context, call)
        place = self.shard.membership.place
        if metadata.get(wire.SHARD_KEY, place) != place:
            raise WrongShardError(
                f"this is shard {place}, not {metadata[wire.SHARD_KEY][:16]!r}; "
                "give all shards the same --fleet, and make a new client if it has changed"
            )
        return context

    def _report(self, method: str, error: PSError, peer: str) -> None:
        """Count each failure, but log one of a kind only now and then, since clients retry."""
        kind = type(error).__name__
        self.shard.errors[kind] += 1
        if self._throttle.allows((method, kind)):
            logger.warning("refused %s from %s: %s", method, peer, error)


async def _serve(
    handler: Any, intake: Intake, context: Context, check: Callable[[Any, Context], None]
) -> Any:
    """A stream gives its first request's share of the budget back before it begins."""
    if inspect.isasyncgenfunction(handler.stream_stream):  # reflection
        async for answer in handler.stream_stream(_requests(handler, intake, context), context):
            await context.write(answer)
        return None
    async with intake.request(context) as data:
        if data is None and not handler.request_streaming:
            raise InvalidInputError("the call ended without a request")
        if handler.unary_unary:
            request, data = handler.request_deserializer(data), None
            check(request, context)
            return await handler.unary_unary(request, context)
    if handler.unary_stream:
        check(request := handler.request_deserializer(data), context)
        return await handler.unary_stream(request, context)
    return await handler.stream_stream(data, context)  # which reads the rest by itself


async def _requests(handler: Any, intake: Intake, context: Context) -> AsyncIterator[Any]:
    while True:
        async with intake.request(context) as data:
            if data is None:
                return
            request = handler.request_deserializer(data)
        yield request


def _as_ps_error(method: str, cause: Exception) -> PSError:
    if isinstance(cause, PSError):
        return cause
    if isinstance(cause, DecodeError):
        return InvalidInputError(f"that is no request for {method}; see service.proto")
    if isinstance(cause, OSError):
        return storage_error(cause)
    logger.error("%s failed", method, exc_info=cause)
    return PSError(f"the server failed ({type(cause).__name__}); see its log")


def _shortened(message: str) -> str:
    data = message.encode(errors="backslashreplace")
    return data[:_MESSAGE_BYTES].decode(errors="ignore") + "..." * (len(data) > _MESSAGE_BYTES)
