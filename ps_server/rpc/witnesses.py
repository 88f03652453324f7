"""Asking the other shards, at a start, whether this one has lost history."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from ps_core.backoff import backoff
from ps_core.errors import PSError
from ps_core.logs import Throttle
from ps_core.v1 import service_pb2 as rpc
from ps_core.v1.service_pb2_grpc import TrainingParameterServerServiceStub
from ps_server.engine.workers import outcome
from ps_server.rpc.peers import open_peer
from ps_server.rpc.secrets import Secrets
from ps_server.shard import Shard
from ps_server.state import losses

logger = logging.getLogger(__name__)

_CALL_SECONDS = 5.0
_FIRST_ROUND_SECONDS = 1.5
_RETRY_SECONDS = 0.1, 10.0


async def witness(shard: Shard, reports: Iterable[rpc.ModelWatermarks]) -> None:
    by_model = defaultdict(list)
    for report in reports:
        if report.own.shard < len(shard.membership.addresses):
            by_model[report.model].append(report)
    index, first_record = shard.membership.index, shard.first_record
    for some in by_model.values():
        plan = partial(losses.witness, reports=some, shard=index, first_record=first_record)
        await outcome(shard.engine.committer.apply(plan))


async def ask_peers(shard: Shard, secrets: Secrets) -> None:
    """Ask each peer until it has answered once. A shard can lose history only while it is down.

    Calls wait until every peer has answered or refused, but for a short while at most.
    """
    membership = shard.membership
    peers = [index for index in range(len(membership.addresses)) if index != membership.index]
    timer = asyncio.get_running_loop().call_later(_FIRST_ROUND_SECONDS, shard.peers_asked.set)
    pauses, warnings = backoff(*_RETRY_SECONDS), Throttle(300)
    while peers:
        shard.peer_started.clear()
        failures = await asyncio.gather(*(_ask(shard, secrets, index) for index in peers))
        shard.peers_asked.set()
        silent = {index: why for index, why in zip(peers, failures, strict=True) if why}
        peers, pause = list(silent), next(pauses)
        # Shards start in any order, so only a peer that stays away is worth a line.
        for index in filter(warnings.allows, silent) if pause > _RETRY_SECONDS[1] / 2 else ():
            logger.warning(
                "cannot ask shard %d whether this one has lost history: %s", index, silent[index]
            )
        with suppress(TimeoutError):
            await asyncio.wait_for(shard.peer_started.wait(), pause)
    timer.cancel()
    shard.peers_asked.set()


async def _ask(shard: Shard, secrets: Secrets, index: int) -> str | None:
    """Returns why the peer has not answered, if it has not."""
    request = rpc.ListWatermarksRequest(all_models=True)
    try:
        channel, metadata = open_peer(secrets, shard.membership, index)
        async with channel, asyncio.timeout(_CALL_SECONDS):
            stub: Any = TrainingParameterServerServiceStub(channel)  # type: ignore[no-untyped-call]
            answer = await stub.ListWatermarks(request, metadata=metadata)
        await witness(shard, answer.models)
    except grpc.aio.AioRpcError as error:
        return error.details() or error.code().name
    except (PSError, TimeoutError) as error:
        return str(error) or "it does not answer"
    return None
