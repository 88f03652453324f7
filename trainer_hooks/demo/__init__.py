"""`ps-demo`: trains a DLRM on SSD-backed tables, streams them, and checks the server's copy."""

import shlex
import shutil
import signal
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ps_client import Client
from ps_core.errors import PSError
from ps_core.version import VersionOption
from trainer_hooks.demo.server import local_server

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinds, and so stops the server
    app(prog_name="ps-demo")


@app.command()
def _demo(
    data: Annotated[
        Path | None, typer.Option(help="A Criteo file. Without one, clicks are generated.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="By default 100, or one pass over --data.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="Use this server instead of starting one.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model's name on the server.")] = None,
    data_dir: Annotated[
        Path, typer.Option(help="Where the trainer and the server keep their rows.")
    ] = Path("ps-demo-data"),
    version: VersionOption = False,
) -> None:
    """Train a DLRM on SSD-backed tables, stream them to ps-server, and compare every row."""
    try:
        if not (find_spec("torch") and find_spec("fbgemm_gpu")):
            raise PSError("it needs torch and FBGEMM: pip install 'raw-embedding-streaming[cpu]'")
        differing = _run(data, steps, address, model, data_dir)
    except PSError as error:
        typer.echo(f"ps-demo: {error}", err=True)
        raise typer.Exit(1) from None
    raise typer.Exit(1 if differing else 0)


def _run(
    data: Path | None, steps: int | None, address: str | None, model: str | None, data_dir: Path
) -> int:
    from trainer_hooks.demo import training  # imports torch, which --help need not wait for

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    batches, steps = training.open_batches(data, steps)
    server_dir = data_dir / "server"
    with ExitStack() as running:
        client = running.enter_context(
            Client(address or running.enter_context(local_server(server_dir)), model, timeout=10)
        )
        client.tables()  # a stream would wait for an absent server, but a demo should say so
        console.print(f"Streaming to ps-server at {client.address}")
        tables = running.enter_context(training.open_tables(data_dir / "trainer", client))
        training.train(tables, islice(batches, steps), steps, console)
        rows, differing = training.compare(tables, client)
        sample = next(tables.scan(name := tables.tables[0].name)).ids[-1]
    console.print(f"Read {rows:,} rows back over gRPC: {differing:,} differing rows.")

    inspect = [_command("ps-inspect"), "--address", address or "127.0.0.1:50051"]
    inspect += ["--model", client.model]
    console.print("\nTo look at the stored rows:")
    if address is None:
        console.print(f"  {shlex.join([_command('ps-server'), '--data-dir', str(server_dir)])} &")
    for arguments in (["tables"], ["get", name, str(sample)], ["stats"]):
        console.print(f"  {shlex.join(inspect + arguments)}")
    return differing


def _command(name: str) -> str:
    """As the user can type it, also where the environment is not activated."""
    beside = Path(sys.executable).with_name(name)
    if shutil.which(name) or not beside.exists():
        return name
    return str(beside.relative_to(Path.cwd()) if beside.is_relative_to(Path.cwd()) else beside)
