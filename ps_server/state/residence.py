"""Whether a model is at home on this shard, or is a mirror, is arriving or has left.

`Residence` in service.proto has the rules. The mover decides, and the shard only records.
"""

import logging

from ps_core.errors import ConflictError, InvalidInputError
from ps_core.v1 import service_pb2 as rpc
from ps_server.state import copies, handover
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import aside, edited, is_copy

logger = logging.getLogger(__name__)

_RECORD_BYTES = 1 << 20
_ADDRESS_BYTES = 2048


def describe(
    catalog: Catalog, request: rpc.DescribeResidenceRequest
) -> rpc.DescribeResidenceResponse:
    model = catalog.model(request.model)
    holds = model.entry.copy.snapshot if copies.is_served(model) else ""
    return rpc.DescribeResidenceResponse(
        residence=model.entry.residence,
        empty=model.is_empty,
        emptied=model.is_empty and request.model in catalog.models and not model.lost,
        holds=holds,
        changed=model.changed,
        has_aside=bool(catalog.model(aside(request.model)).tables),
        state=handover.pack(model) if request.with_state else b"",
    )


def change(catalog: Catalog, request: rpc.SetResidenceRequest) -> Commit:
    model, wanted = catalog.model(request.model), request.residence
    current, address = model.entry.residence, wanted.destination
    # The address travels as gRPC metadata, which takes nothing else.
    fits = address.isascii() and address.isprintable() and len(address) <= _ADDRESS_BYTES
    fits &= bool(address) or not wanted.moved
    if not fits or wanted.ByteSize() > _RECORD_BYTES or wanted.role not in wanted.Role.values():
        raise InvalidInputError("that is no residence; see service.proto")
    if current == wanted:
        return Commit()
    is_taken = current.role == current.ROLE_HOME and not model.is_empty
    if current != request.expected or (is_copy(wanted) and is_taken):
        raise ConflictError(
            f"model {request.model!r} has just been written, mirrored or moved by somebody else; "
            "make sure that only one of them runs, and try again"
        )
    if wanted.role == wanted.ROLE_LEAVING and current.role == current.ROLE_HOME:
        model.check_not_rolling_back()
    if (wanted.role, wanted.moved) != (current.role, current.moved):
        role = wanted.Role.Name(wanted.role).removeprefix("ROLE_").lower()
        logger.info("model %r is now: %s", request.model, "moved" if wanted.moved else role)
    commit = Commit()
    commit.stored.models.append(edited(model.entry))
    commit.stored.models[0].residence.CopyFrom(wanted)
    commit.stored.models[0].copy.session = ""  # which stops a copy that began under the old record
    return commit


def admit(catalog: Catalog, hello: rpc.Hello) -> Commit:
    """Raise unless writers are welcome. The first one stops any copy into the live tables."""
    commit, model = Commit(), catalog.model(hello.model)
    entry = model.entry
    takes_mirror = hello.takeover and entry.residence.role == rpc.Residence.ROLE_MIRROR
    if not takes_mirror:
        model.check_writable()
    if takes_mirror or entry.copy.session:
        commit.stored.models.append(edited(entry))
        commit.stored.models[0].ClearField("residence")
        commit.stored.models[0].ClearField("copy")
    if takes_mirror:
        logger.warning("run %r takes over the mirror of model %r", hello.run, hello.model)
    return commit
