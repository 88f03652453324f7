"""`python -m trainer_hooks train.py ARGS`: runs a script as if it began with `install()`."""

import os
import runpy
import sys
from pathlib import Path

import trainer_hooks

_USAGE = """usage: python -m trainer_hooks [--all] SCRIPT [ARGS...]
       torchrun [OPTIONS] -m trainer_hooks [--all] SCRIPT [ARGS...]

Runs SCRIPT, and streams the tables that have enable_raw_embedding_streaming=True.
With --all, models whose tables lack that flag are streamed too.
The server is at PS_ADDRESS, or else at 127.0.0.1:$LOCAL_RES_PORT."""


def main() -> None:
    arguments = sys.argv[1:]
    if every_model := arguments[:1] == ["--all"]:
        del arguments[0]
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    if not arguments:
        sys.exit(_USAGE)
    script = Path(arguments[0])
    if not script.is_file():
        sys.exit(f"trainer_hooks: there is no script {str(script)!r}; give the path of a .py file")
    # As `python SCRIPT` would have them.
    sys.argv = arguments
    sys.path[0] = str(script.resolve().parent)
    trainer_hooks.install()  # which says how to get torch if it is missing
    if every_model:
        from trainer_hooks.model.installation import install_all

        install_all()
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        if not end.code:
            _say_if_nothing_streamed(every_model)
        raise
    _say_if_nothing_streamed(every_model)


def _say_if_nothing_streamed(every_model: bool) -> None:
    if trainer_hooks.Stream._any_started or os.environ.get("RANK", "0") != "0":
        return
    if every_model:
        cause = "no model with an embedding table was trained"
    else:
        cause = (
            "no table with enable_raw_embedding_streaming=True was trained; set that flag, or put "
            "--all before the script"
        )
    print(f"trainer_hooks: nothing was streamed from this process, as {cause}", file=sys.stderr)


if __name__ == "__main__":
    main()
