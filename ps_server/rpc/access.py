"""Keeping a call within its token's rights, for as long as the call lasts.

A method never checks a model itself. Every request reaches it through an `AdmittedCall`, which
finds the models that the request names by the proto's own description of it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from google.protobuf.message import Message

from ps_core import names, wire
from ps_core.errors import AccessDeniedError, UnavailableError
from ps_server.rpc.bounds import Context
from ps_server.rpc.secrets import Secrets
from ps_server.rpc.tokens import Role
from ps_server.shard import Shard


class AdmittedCall:
    """Stands in for the gRPC context of a call to a server that has tokens."""

    def __init__(
        self,
        context: Context,
        secrets: Secrets,
        authorization: str,
        role: Role,
        parse: Callable[[bytes], Message] | None,
        *,
        is_stream: bool,
    ) -> None:
        """Raises unless the token has `role`. `parse` is None for a call that concerns no model."""
        assert secrets.tokens
        self._context, self._secrets, self._tokens = context, secrets, secrets.tokens
        self._authorization, self._role = authorization, role
        self._is_stream = is_stream
        self.rights = self._tokens.authorize(authorization, role)
        # Only a limited token pays for a second parsing of its requests.
        self._parse = None if self.rights.covers_all(role) else parse

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def read(self) -> Any:
        data = await self._context.read()
        self._check_token()
        if self._parse and isinstance(data, bytes):
            self._check_models(self._parse(data))
        return data

    async def write(self, message: Any) -> None:
        self._check_token()
        await self._context.write(message)

    def _check_token(self) -> None:
        """End a stream whose token has been changed. Its client reconnects, and is judged anew."""
        tokens = self._secrets.tokens
        if tokens and tokens is not self._tokens:
            if tokens.find(self._authorization) != self.rights:
                raise UnavailableError(
                    "the token of this call was changed or removed on the server"
                )
            self._tokens = tokens

    def _check_models(self, request: Message) -> None:
        models = list(models_of(request))
        # In a stream, a request such as a batch belongs to the model that an earlier one named.
        if not models and not (self._is_stream and _has_model(request.DESCRIPTOR)):
            raise AccessDeniedError("this call names no model, and the token is for only some")
        for model in models:
            if not self.rights.covers(self._role, names.check_name(model, "model")):
                raise AccessDeniedError(
                    f"the token does not have the {self._role.name.lower()} role for model "
                    f"{model!r}; check PS_MODEL, or use a token for that model"
                )


def may_see(context: object) -> Callable[[str], bool]:
    """A test of whether the caller may learn of a model, for answers that list several models."""
    if isinstance(context, AdmittedCall):
        return functools.partial(context.rights.covers, Role.READ)
    return lambda _: True


def model_name(given: str) -> str:
    return names.check_name(given or names.DEFAULT_MODEL, "model")


def fill_in_model(request: Any) -> None:
    """Check the name of the model that a request is about, or give it the default."""
    for part in (request, *(getattr(request, f, None) for f in ("hello", "selection", "session"))):
        if part is not None and hasattr(part, "model"):
            part.model = model_name(part.model)


def check_here(shard: Shard, request: Message, context: Context) -> None:
    """Raise if a model that the request names has moved, unless the caller wants what is left."""
    if shard.has_moved_models and wire.STAY_KEY not in dict(context.invocation_metadata() or ()):
        for name in models_of(request):
            shard.engine.live.catalog.model(name).check_here()


def models_of(message: Message, *, named_above: bool = False) -> Iterator[str]:
    """The values of all fields called `model`, at any depth.

    An empty field stands for the default model, as it does for the methods. That holds for an
    absent `hello` or `selection` too, but not below a message that has a `model` of its own.
    """
    if "model" in message.DESCRIPTOR.fields_by_name:
        model = message.model  # type: ignore[attr-defined]
        if model or not named_above:
            yield model or names.DEFAULT_MODEL
        named_above = True
    for field in _fields_with_models(message.DESCRIPTOR):
        value = getattr(message, field.name)
        if isinstance(value, Message):
            optional = named_above or field.containing_oneof
            value = [value] if message.HasField(field.name) or not optional else []
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from models_of(inner, named_above=named_above)


@functools.cache
def _has_model(descriptor: Any, above: tuple[Any, ...] = ()) -> bool:
    """`above` holds the enclosing types, so that a type which contains itself ends the search."""
    inner = {field.message_type for field in descriptor.fields} - {None, descriptor, *above}
    return "model" in descriptor.fields_by_name or any(
        _has_model(each, (*above, descriptor)) for each in inner
    )


@functools.cache
def _fields_with_models(descriptor: Any) -> list[Any]:
    return [f for f in descriptor.fields if f.message_type and _has_model(f.message_type)]
