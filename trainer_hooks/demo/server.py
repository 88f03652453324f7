"""A ps-server process for as long as the demo runs."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ps_core.errors import UnavailableError

_READY = "listening on "


@contextmanager
def local_server(data_dir: Path) -> Iterator[str]:
    """Gives its address, which is on loopback."""
    flags = ["--host", "127.0.0.1", "--port", "0", "--data-dir", str(data_dir.absolute())]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-m", "ps_server", *flags],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # so that after Ctrl-C it is still there for the last rows
        ) as server,
    ):
        try:
            ready = next((line for line in server.stdout or () if line.startswith(_READY)), None)
            if ready is None:
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2]
                raise UnavailableError(f"ps-server did not start: {cause}")
            yield ready.removeprefix(_READY).strip()
        finally:
            server.terminate()
            try:
                server.wait(60)
            except subprocess.TimeoutExpired:
                server.kill()
