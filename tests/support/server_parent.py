"""`python -m tests.support.server_parent`: the process from which the tests' servers are forked."""

import os
import sys

from ps_server.__main__ import main
from ps_server.process import cli  # noqa: F401 - which `main` would import
from ps_server.rpc.lookups import load_loops
from tests.support.processes import fork_on_request


def server(folder, environment, *flags):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = flags
    main()


if __name__ == "__main__":
    load_loops()
    fork_on_request(server=server)
