"""The options of `ps-valkey`, and its life as a process."""

import logging
import os
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, cast

import typer
from typer import Option

from ps_client import Client
from ps_core.errors import PSError
from ps_core.logs import configure_logging
from ps_core.metrics import serve_metrics
from ps_core.quantize import Encoding
from ps_core.version import VersionOption
from serving_hooks.follower.loop import CALL_SECONDS, Follower
from serving_hooks.follower.snapshots import choose_snapshot
from serving_hooks.follower.stats import collector
from serving_hooks.follower.status import Status
from serving_hooks.valkey.connection import connect
from serving_hooks.valkey.keys import PARTITIONS, KeyScheme
from serving_hooks.valkey.sink import ValkeySink

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_WAKE_SECONDS = 0.1
_STOP_SECONDS = 3

_metrics = collector(
    "ps_valkey", {"recoveries": "Times that Valkey was found to have lost writes."}, gauges={}
)


@app.command(context_settings={"auto_envvar_prefix": "PS_VALKEY"})
def run(
    url: Annotated[
        list[str], Option(help="A node, as redis://HOST:PORT or rediss://... Repeat it for spares.")
    ],
    password_file: Annotated[Path | None, Option(help="Holds Valkey's password.")] = None,
    address: Annotated[str | None, Option(help="Any shard. By default PS_ADDRESS.")] = None,
    model: Annotated[str | None, Option(help="By default PS_MODEL, or else 'default'.")] = None,
    table: Annotated[
        list[str] | None, Option(help="Follow only this table. It may be repeated.")
    ] = None,
    label: Annotated[
        str | None, Option(help="Keep to the snapshot that has this label, and not live.")
    ] = None,
    snapshot: Annotated[str | None, Option(help="Keep to this snapshot, and not live.")] = None,
    encoding: Annotated[str, Option(help="exact, float16, int8 or int4.")] = "exact",
    namespace: Annotated[
        str | None, Option(help="Part of every key. By default the model's name.")
    ] = None,
    partitions: Annotated[int, Option(help="Hashes for each table. Best a prime.")] = PARTITIONS,
    metrics_port: Annotated[
        int | None, Option(min=1, max=65535, help="Serve Prometheus metrics here.")
    ] = None,
    metrics_host: Annotated[str, Option(help="Address for the metrics.")] = "127.0.0.1",
    log_json: Annotated[bool, Option("--log-json", help="Log one JSON object a line.")] = False,
    version: VersionOption = False,
) -> None:
    """Keep a Valkey or Redis cluster, or one node, equal to a parameter server's tables."""
    configure_logging(as_json=log_json)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    try:
        client = Client(address, model, timeout=CALL_SECONDS)
        scheme = KeyScheme(
            namespace or client.model, client.model, cast(Encoding, encoding), partitions
        )
        status = Status(client, f"valkey-{scheme.namespace}")
        choice = choose_snapshot(client, label, snapshot)
        connecting = partial(connect, url, password_file)
        sink = ValkeySink(client, status, connecting, scheme, table or (), live=choice is None)
        if metrics_port:
            _metrics.publish(sink.stats)
            serve_metrics(metrics_host, metrics_port)
    except (PSError, OSError) as error:
        sys.exit(f"ps-valkey: {error}")
    follower = Follower(client, status, sink, choice)
    # Python runs a handler on this thread alone, and only when it wakes. Linux may hand the signal
    # to another thread, which would not end a wait without a timeout here.
    while not signals and not status.stopping.wait(_WAKE_SECONDS):
        pass
    status.stopping.set()
    # A moment to save its cursor. Without that, the next start only replays more.
    follower.join(_STOP_SECONDS)
    # The follower has logged its error. Threads that wait for Valkey or a shard must not hold us.
    logging.shutdown()
    os._exit(1 if status.error else 0)
