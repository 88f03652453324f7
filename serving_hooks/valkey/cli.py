"""The options of `ps-valkey`, and its life as a process."""

import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, cast

import typer
from prometheus_client import start_http_server
from typer import Option

from ps_client import Client
from ps_core.errors import InvalidInputError, PSError
from ps_core.logs import configure_logging
from ps_core.quantize import Encoding
from serving_hooks.follower.metrics import FollowerMetrics
from serving_hooks.follower.status import CALL_SECONDS
from serving_hooks.valkey.connection import connect
from serving_hooks.valkey.keys import PARTITIONS, KeyScheme
from serving_hooks.valkey.sink import ValkeyFollower

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

_STOP_SECONDS = 3

_metrics = FollowerMetrics(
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
) -> None:
    """Keep a Valkey or Redis cluster, or one node, equal to a parameter server's tables."""
    configure_logging(as_json=log_json)
    try:
        with Client(address, model, timeout=CALL_SECONDS) as client:
            scheme = KeyScheme(
                namespace or client.model, client.model, cast(Encoding, encoding), partitions
            )
            connecting = partial(connect, url, password_file)
            follower = ValkeyFollower(client, connecting, scheme, table or ())
            if metrics_port:
                _serve_metrics(follower, metrics_host, metrics_port)
            _stop_on_signals(follower)
            follower.run()
    except (PSError, OSError) as error:
        sys.exit(f"ps-valkey: {error}")
    finally:
        signal.alarm(0)


def _stop_on_signals(follower: ValkeyFollower) -> None:
    """Give it a moment to save its cursor. Without that, the next start only replays more."""

    def stop(*_: object) -> None:
        follower.stop()
        signal.alarm(signal.alarm(0) or _STOP_SECONDS)

    signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)


def _serve_metrics(follower: ValkeyFollower, host: str, port: int) -> None:
    _metrics.publish(follower.stats)
    try:
        start_http_server(port, host)
    except OSError as error:
        raise InvalidInputError(
            f"cannot serve metrics on {host}, port {port}: {error}; choose another --metrics-port"
        ) from None
