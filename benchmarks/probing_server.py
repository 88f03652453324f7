"""ps-server with gRPC's own flow control, which bounds nothing that callers may send unasked."""

import runpy
from typing import Any

import grpc

_FLOW_CONTROL = ("grpc.http2.bdp_probe", "grpc.http2.lookahead_bytes")
_make_server = grpc.aio.server


def _probing_server(*, options: list[tuple[str, Any]], **arguments: Any) -> grpc.aio.Server:
    kept = [option for option in options if option[0] not in _FLOW_CONTROL]
    assert len(kept) == len(options) - len(_FLOW_CONTROL)
    return _make_server(options=kept, **arguments)


if __name__ == "__main__":
    grpc.aio.server = _probing_server  # type: ignore[assignment]
    runpy.run_module("ps_server", run_name="__main__")
