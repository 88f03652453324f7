"""A Kubernetes control plane on loopback. It has no node, so its pods are made and never run."""

import json
import os
import secrets
import subprocess

from ps_tools import secrets as secret_files
from tests.support.deployments import run, tool
from tests.support.servers import free_port, wait_until


class Cluster:
    def __init__(self, folder):
        self._folder, self._processes = folder, []
        self._config = folder / "kubeconfig"
        # The tools know of this cluster alone, and keep their files in its folder.
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "KUBECONFIG": str(self._config),
        }

    def start(self):
        keys, port, token = self._folder / "keys", free_port(), secrets.token_hex(16)
        secret_files.create(keys, [], days=1)
        (keys / "users.csv").write_text(f"{token},tester,1,system:masters\n")
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{keys}/ca.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.touch(0o600)
        self._config.write_text(json.dumps(config))
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._launch(
            "etcd",
            f"--data-dir={self._folder / 'etcd'}",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        )
        self._launch(
            "kube-apiserver",
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--tls-cert-file={keys / 'tls.crt'}",
            f"--tls-private-key-file={keys / 'tls.key'}",
            f"--token-auth-file={keys / 'users.csv'}",
            f"--service-account-key-file={keys / 'client.crt'}",
            f"--service-account-signing-key-file={keys / 'client.key'}",
            f"--service-account-issuer=https://127.0.0.1:{port}",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        wait_until(self._is_ready, 180)
        self._launch(
            "kube-controller-manager",
            f"--kubeconfig={self._config}",
            "--controllers=serviceaccount,statefulset,deployment,replicaset,job",
            "--leader-elect=false",
            "--secure-port=0",
        )
        return self

    def _launch(self, program, *flags):
        with (self._folder / "log").open("ab") as log:
            options = {"stdout": log, "stderr": log, "env": self._environment}
            self._processes.append(subprocess.Popen([tool(program), *flags], **options))

    def _is_ready(self):
        log = self._folder / "log"
        assert not any(process.poll() for process in self._processes), log.read_text()[-2000:]
        return self.attempt("kubectl", "get", "--raw=/readyz").returncode == 0

    def attempt(self, program, *arguments):
        command = [tool(program), *arguments]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True)

    def run(self, program, *arguments, **options):
        return run(tool(program), *arguments, env=self._environment, **options)

    def get(self, namespace, kind):
        """The objects of that kind, by name."""
        listed = json.loads(self.run("kubectl", "get", kind, "-n", namespace, "-o", "json"))
        return {each["metadata"]["name"]: each for each in listed["items"]}

    def kill(self):
        for process in reversed(self._processes):
            process.kill()
            process.wait()
