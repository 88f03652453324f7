"""The `ps-server` command."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ps_core.errors import InvalidInputError, PSError
from ps_core.logs import configure_logging
from ps_core.units import parse_size
from ps_core.version import VersionOption
from ps_server.engine.engine import EngineOptions
from ps_server.process import supervisor
from ps_server.process.daemon import serve
from ps_server.process.settings import Settings, is_loopback
from ps_server.rpc.secrets import Secrets
from ps_server.state.membership import Membership

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _size(text: str, flag: str) -> int:
    size = parse_size(text)
    if size < 1 << 16:
        raise InvalidInputError(f"{flag} {text} is under 64KiB; add a unit, as in 512MiB")
    return size


@app.command(context_settings={"auto_envvar_prefix": "PS_SERVER"})
def run(
    host: Annotated[str, Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 50051,
    data_dir: Annotated[Path, Option(help="Created if absent.")] = Path("ps-data"),
    cache_size: Annotated[str, Option(help="Memory for hot rows and caches.")] = "1GiB",
    log_size: Annotated[str, Option(help="How much change log to keep for followers.")] = "1GiB",
    changes_size: Annotated[
        str, Option(help="How many changed ids to keep, at 12 bytes each, for catching up.")
    ] = "2GiB",
    sync: Annotated[bool, Option("--sync", help="Acknowledge only what is on the disk.")] = False,
    lease_seconds: Annotated[
        float, Option(min=0.1, help="How long a silent run keeps its tables.")
    ] = 15,
    fleet: Annotated[
        str, Option(help="All shards, as HOST:PORT=CAPACITY,... and alike on each.")
    ] = "",
    shard: Annotated[int, Option(min=0, help="This server's position in --fleet.")] = 0,
    shards: Annotated[
        int, Option(min=1, max=256, help="Run this many shards here, on ports from --port up.")
    ] = 1,
    advertise: Annotated[
        str | None, Option(help="With --shards: the host name by which clients reach them.")
    ] = None,
    tls_cert: Annotated[Path | None, Option(help="PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, Option(help="PEM private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, Option(help="Demand client certificates signed by this authority.")
    ] = None,
    tls_peer_ca: Annotated[
        Path | None,
        Option(help="The authority of the other shards' certificates, if --tls-cert lacks it."),
    ] = None,
    token_file: Annotated[
        Path | None,
        Option(help="Lines of ROLE:TOKEN or ROLE(MODEL, ...):TOKEN. Or set PS_SERVER_TOKENS."),
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Listen beyond loopback without TLS and authentication.")
    ] = False,
    metrics_port: Annotated[
        int | None, Option(min=1, max=65535, help="Serve Prometheus metrics here.")
    ] = None,
    health_port: Annotated[
        int | None, Option(min=1, max=65535, help="Also serve health checks here, without TLS.")
    ] = None,
    log_json: Annotated[bool, Option("--log-json", help="Log one JSON object a line.")] = False,
    max_writers: Annotated[int, Option(min=1, help="Open write streams.")] = 4096,
    max_subscribers: Annotated[int, Option(min=1, help="Open subscriptions; also scans.")] = 1024,
    max_connections: Annotated[int, Option(min=1, help="Open connections.")] = 16384,
    discard_damaged_log: Annotated[
        bool,
        Option(
            "--discard-damaged-log",
            help="Start despite a damaged log, losing all changes after the damage.",
        ),
    ] = False,
    version: VersionOption = False,
) -> None:
    """Store embedding rows that trainers stream, and serve them to readers and followers."""
    configure_logging(as_json=log_json)
    host = host.strip("[]")
    settings = Settings(
        host=host,
        port=port,
        data_dir=data_dir,
        engine=EngineOptions(
            _size(cache_size, "--cache-size"),
            _size(log_size, "--log-size"),
            _size(changes_size, "--changes-size"),
            sync,
            discard_damaged_log,
        ),
        membership=Membership.parse(fleet, shard),
        lease_seconds=lease_seconds,
        max_writers=max_writers,
        max_subscribers=max_subscribers,
        max_connections=max_connections,
        secrets=Secrets(
            cert=tls_cert,
            key=tls_key,
            client_ca=tls_client_ca,
            peer_ca=tls_peer_ca,
            token_file=token_file,
            token_text=os.environ.get("PS_SERVER_TOKENS", ""),
        ),
        metrics_port=metrics_port,
        health_port=health_port,
    )
    secured = settings.secrets.tls and (settings.secrets.tokens or tls_client_ca)
    if not (is_loopback(host) or secured or insecure):
        raise InvalidInputError(
            f"--host {host} is not loopback, so it needs TLS (--tls-cert, --tls-key) and "
            "authentication (--token-file or --tls-client-ca); or pass --insecure"
        )
    if shards > 1:
        if fleet:
            raise InvalidInputError("--shards makes its own fleet; leave out --fleet")
        raise typer.Exit(supervisor.supervise(settings, shards, advertise))
    if supervisor.SUPERVISED in os.environ:
        supervisor.stop_with_supervisor()
    serve(settings)


def main() -> None:
    try:
        app(prog_name="ps-server")
    except (PSError, OSError) as error:
        sys.exit(f"ps-server: {error}")
