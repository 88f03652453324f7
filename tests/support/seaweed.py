"""SeaweedFS's S3 on loopback, with one bucket and one pair of keys."""

import json
import os
import signal
import subprocess
from urllib.request import ProxyHandler, Request, build_opener

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.deployments import tool
from tests.support.servers import free_port, wait_until

BUCKET = "models"
_KEY, _SECRET = "tester", "no-secret"


class Seaweed:
    """It keeps its ports and data across restarts."""

    def __init__(self, folder):
        self.process, self._folder = None, folder
        self._ports = {
            f"{role}.port{kind}": free_port()
            for role in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        self.settings = {
            "endpoint": f"http://127.0.0.1:{self._ports['s3.port']}",
            "region": "us-east-1",
            "access_key_id": _KEY,
            "secret_access_key": _SECRET,
        }
        credentials = [{"accessKey": _KEY, "secretKey": _SECRET}]
        identity = {"name": _KEY, "credentials": credentials, "actions": ["Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def take_over(self, monkeypatch):
        """From now on, any s3:// URL of this process and its children leads here."""
        for name in list(os.environ):
            if name.upper().startswith("AWS_") or name.upper().endswith("_PROXY"):
                monkeypatch.delenv(name)
        for name, value in {**self.settings, "allow_http": "true"}.items():
            monkeypatch.setenv(f"AWS_{name.upper()}", value)

    def store(self):
        return S3Store(
            BUCKET,
            **self.settings,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def start(self):
        options = {
            **self._ports,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": self._folder,
            "master.telemetry": "false",
            "master.electionTimeout": "500ms",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "volume.minFreeSpace": "64MiB",
            "s3.config": self._folder / "s3.json",
            "s3.port.iceberg": 0,
        }
        command = [tool("weed"), "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        wait_until(self._serves, 120)
        return self

    def _serves(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()[-2000:]
        folder = f"http://127.0.0.1:{self._ports['filer.port']}/buckets/{BUCKET}/"
        try:
            if not (made := self._folder / "bucket").exists():
                build_opener(ProxyHandler({})).open(Request(folder, method="POST"), None, 9).close()
                made.touch()
            self.store().put("probe", b"x" * 4096)
            return len(self.store().get("probe").bytes()) == 4096
        except (BaseError, OSError):
            return False

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
