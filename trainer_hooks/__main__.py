"""`python -m trainer_hooks train.py ARGS`: runs a script as if it began with `install()`."""

import runpy
import sys
from pathlib import Path

import trainer_hooks

_USAGE = """usage: python -m trainer_hooks SCRIPT [ARGS...]
       torchrun [OPTIONS] -m trainer_hooks SCRIPT [ARGS...]

Runs SCRIPT, and streams the tables that have enable_raw_embedding_streaming=True.
The server is at PS_ADDRESS, or else at 127.0.0.1:$LOCAL_RES_PORT."""


def main() -> None:
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    if len(sys.argv) < 2:
        sys.exit(_USAGE)
    script = Path(sys.argv[1])
    if not script.is_file():
        sys.exit(f"trainer_hooks: there is no script {str(script)!r}; give the path of a .py file")
    # As `python SCRIPT` would have them.
    sys.argv = sys.argv[1:]
    sys.path[0] = str(script.resolve().parent)
    trainer_hooks.install()
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
