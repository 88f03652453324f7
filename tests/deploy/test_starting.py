"""Servers started with each deployment's own arguments, variables and secrets."""

import json
import re
import shutil
import subprocess
import sys

import grpc
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ps_client import Client, Credentials, errors
from ps_tools import secrets as secret_files
from tests.support.deployments import (
    DEPLOY,
    Machine,
    dockerfile,
    documents,
    image_environment,
    rendered,
)
from tests.support.inspecting import contents, fill, stored
from tests.support.metrics import scrape
from tests.support.servers import start_all


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy") / "secrets"
    secret_files.create(folder, ["*.ps-shards.recsys.svc"], days=1)
    return folder


def credentials(secrets, role, **options):
    return Credentials(token_file=secrets / f"{role}.token", ca=secrets / "ca.crt", **options)


def check_stores_rows(server, secrets, **options):
    with Client(server.address, credentials=credentials(secrets, "write", **options)) as client:
        batch = fill(client, "t", range(100))
        assert contents(stored(client, "t")) == contents(batch)
        shards = len(client.placement())
    with (
        Client(server.address, credentials=Credentials(ca=secrets / "ca.crt")) as stranger,
        pytest.raises(errors.UnauthenticatedError),
    ):
        stranger.tables()
    return shards


def check_metrics(port):
    assert "ps_server_rows_written_total{" in scrape(port)


def mount_secrets(machine, pod, container, secrets):
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        for item in volumes.get(mount["name"], {}).get("secret", {}).get("items", ()):
            machine.place(f"{mount['mountPath']}/{item['path']}", secrets / item["key"])


def check_pod(machine, template, container, server):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        address = f"127.0.0.1:{machine.port(container[probe]['grpc']['port'])}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 60)
        assert answer.status == answer.SERVING
    check_metrics(machine.port(template["metadata"]["annotations"]["prometheus.io/port"]))
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert (machine.path(mounts["data"]) / "store.json").exists()
    assert server.stop() == 0
    assert json.loads(server.log_path.read_text().splitlines()[-1])["level"] == "info"


@pytest.mark.slow
def test_the_charts_stateful_set_makes_a_fleet(tmp_path, secrets, started):
    objects, name = rendered(shards={"count": 2, "capacities": [1, 2.5]}), "ps-shard"
    spec = objects["StatefulSet", name]["spec"]
    assert ("Service", spec["serviceName"]) in objects
    pod = spec["template"]["spec"]
    (container,) = pod["containers"]
    hosts = [f"{name}-{i}.{spec['serviceName']}.recsys.svc" for i in range(spec["replicas"])]
    machines = {host: Machine(tmp_path / host) for host in hosts}
    for index, machine in enumerate(machines.values()):
        fields = {"metadata.labels['apps.kubernetes.io/pod-index']": str(index)}
        text = "\n".join(container["args"])
        for variable in container["env"]:
            value = fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            text = text.replace(f"$({variable['name']})", value)
        text = re.sub(r"([\w.-]+):(\d+)", lambda m: f"127.0.0.1:{machines[m[1]].port(m[2])}", text)
        mount_secrets(machine, pod, container, secrets)
        started.append(machine.server(text.splitlines(), image_environment()))
    start_all(started)
    assert check_stores_rows(started[-1], secrets, server_name=hosts[0]) == spec["replicas"]
    for machine, server in zip(machines.values(), started, strict=True):
        check_pod(machine, spec["template"], container, server)


@pytest.mark.slow
def test_the_sidecar_serves_its_trainer(tmp_path, secrets, started, monkeypatch):
    template = documents("sidecar.yaml")["Job"]["spec"]["template"]
    pod, machine = template["spec"], Machine(tmp_path)
    (sidecar,), (trainer,) = pod["initContainers"], pod["containers"]
    assert sidecar["restartPolicy"] == "Always"
    for container in (sidecar, trainer):
        mount_secrets(machine, pod, container, secrets)
    started.append(machine.server(sidecar["args"], image_environment()))
    server = started[0].start()
    variables = machine.environment({each["name"]: each["value"] for each in trainer["env"]})
    assert variables["PS_ADDRESS"] == server.address
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with Client() as client:
        batch = fill(client, "t", range(100))
        assert contents(stored(client, "t")) == contents(batch)
    check_pod(machine, template, sidecar, server)


@pytest.mark.slow
def test_the_compose_service_is_healthy_and_scraped_where_prometheus_looks(
    tmp_path, secrets, started
):
    compose, machine = yaml.safe_load((DEPLOY / "compose.yaml").read_text()), Machine(tmp_path)
    service = compose["services"]["ps-server"]
    for name, secret in compose["secrets"].items():
        machine.place(f"/run/secrets/{name}", secrets.parent / secret["file"])
    assert dockerfile()["ENTRYPOINT"] == ['["ps-server"]']
    started.append(machine.server(service["command"], image_environment()))
    server = started[0].start()
    check_stores_rows(server, secrets)
    (job, _) = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    check_metrics(machine.port(job["static_configs"][0]["targets"][0].removeprefix("ps-server:")))
    assert (machine.path(service["volumes"][0].partition(":")[2]) / "store.json").exists()

    def health():
        command = [sys.executable, DEPLOY / "healthcheck.py"]
        return subprocess.run(command, env=server.variables, capture_output=True).returncode

    assert (health(), server.stop(), health()) == (0, 0, 1)


@pytest.mark.slow
def test_the_systemd_unit_serves(tmp_path, secrets, started):
    text, machine = (DEPLOY / "systemd" / "ps-server.service").read_text(), Machine(tmp_path)
    for specifier, folder in {"%S": "/var/lib", "%C": "/var/cache", "%t": "/run"}.items():
        text = text.replace(specifier, folder)
    copying = re.search(r"^ExecStartPre=\+(.*)", text, re.MULTILINE)[1]
    assert f"ExecReload=+{copying}\n" in text
    shutil.copytree(secrets, machine.path("/etc/ps-server/secrets"))
    runtime = re.search(r"^RuntimeDirectory=(.*)", text, re.MULTILINE)[1]
    machine.path(f"/run/{runtime}").mkdir(parents=True)
    program, *words = copying.split()
    subprocess.run([program, *(machine.rebound("", word) for word in words)], check=True)
    variables = dict(re.findall(r"^Environment=(\w+)=(.*)", text, re.MULTILINE))
    _, *arguments = re.search(r"^ExecStart=(.*)", text, re.MULTILINE)[1].split()
    started.append(machine.server(arguments, variables))
    check_stores_rows(started[0].start(), secrets)
    check_metrics(machine.port(variables["PS_SERVER_METRICS_PORT"]))
    state = re.search(r"^StateDirectory=(.*)", text, re.MULTILINE)[1]
    assert machine.path(f"/var/lib/{state}/store.json").exists()
    assert started[0].stop() == 0
