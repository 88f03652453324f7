"""`python -m tests.fuzz PARSER [libFuzzer flags]`: fuzzes one of our parsers with atheris.

A parser may refuse its input with one of our errors. Anything else is a finding, to be fixed and
kept as a test in tests/release/test_parsers.py.
"""

import sys
import tempfile
from pathlib import Path

import atheris

_OURS = ["ps_core", "ps_client", "ps_server", "trainer_hooks.criteo"]
_COMPILED = ["ps_core.id_map", "ps_core.v1", "ps_server.v1"]  # Numba cannot read patched bytecode

with atheris.instrument_imports(include=_OURS, exclude=_COMPILED):
    from tests.support.parsers import PARSERS, feed

name = sys.argv[1]
with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(PARSERS[name][1]()):
        Path(corpus, str(number)).write_bytes(seed)
    flags = ["-max_total_time=60", "-timeout=10", "-print_final_stats=1", *sys.argv[2:]]
    atheris.Setup([sys.argv[0], *flags, corpus], lambda data: feed(name, data))
    atheris.Fuzz()
