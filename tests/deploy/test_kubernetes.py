"""The chart and the sidecar's manifest, applied to a real API server with its controllers."""

import json

import pytest
import typer
import yaml

from ps_tools import secrets
from ps_tools.cli.app import app
from tests.support.cluster import Cluster
from tests.support.deployments import CHART, DEPLOY, dockerfile, helm_values, rendered
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

EVERYTHING = {
    "mutualTls": True,
    "shards": {"count": 5, "storageClass": "ssd", "podAnnotations": {"team": "ads"}},
    "backup": {"url": "s3://bucket/a folder", "envSecret": "ps-bucket"},
    "mirror": {"to": "serving-shard-0.serving-shards.recsys.svc:50051", "mutualTls": True},
    "monitoring": {"podMonitor": True, "alerts": True},
}


def operator_resource(kind):
    """Stands in for a definition of the Prometheus Operator's, without its schema."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def helm(command, **changes):
    return ["helm", command, "ps", CHART, "-n", "recsys", *helm_values(EVERYTHING | changes)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """With everything installed, in a namespace that admits only confined pods."""
    folder = tmp_path_factory.mktemp("cluster")
    secrets.create(folder / "secrets", ["*.ps-shards.recsys.svc"], days=1)
    cluster = Cluster(folder)
    try:
        run = cluster.start().run
        definitions = yaml.safe_dump_all(map(operator_resource, ["PodMonitor", "PrometheusRule"]))
        run("kubectl", "apply", "-f", "-", input=definitions)
        run("kubectl", "create", "namespace", "recsys")
        policy = "pod-security.kubernetes.io/enforce=restricted"
        run("kubectl", "label", "namespace", "recsys", policy)
        files = f"--from-file={folder / 'secrets'}"
        run("kubectl", "create", "secret", "generic", "ps-credentials", "-n", "recsys", files)
        assert "PS_ADDRESS=ps-shard-0.ps-shards.recsys.svc:50051," in run(*helm("install"))
        run("kubectl", "apply", "-n", "recsys", "-f", DEPLOY / "kubernetes" / "sidecar.yaml")
        yield cluster
    finally:
        cluster.kill()


@pytest.fixture(scope="module")
def pods(cluster):
    """Five shards, the watcher, the mirror and the trainer."""
    wait_until(lambda: len(cluster.get("recsys", "pods")) == 8, 120)
    return cluster.get("recsys", "pods")


def test_no_field_of_the_chart_is_unknown_to_kubernetes(cluster):
    objects = yaml.safe_dump_all(rendered(**EVERYTHING).values())
    check = ["apply", "-n", "recsys", "--dry-run=server", "--validate=strict", "-f", "-"]
    assert cluster.run("kubectl", *check, input=objects).count("(server dry run)") == 7


def test_each_shard_has_its_index_a_volume_and_the_name_that_the_fleet_gives_it(cluster, pods):
    claims = cluster.get("recsys", "persistentvolumeclaims")
    for index in range(5):
        pod = pods[f"ps-shard-{index}"]
        assert pod["metadata"]["labels"]["apps.kubernetes.io/pod-index"] == str(index)
        assert claims[f"data-ps-shard-{index}"]["spec"]["storageClassName"] == "ssd"
        (fleet,) = (a for a in pod["spec"]["containers"][0]["args"] if a.startswith("--fleet="))
        address = "{hostname}.{subdomain}.recsys.svc:50051=1".format(**pod["spec"])
        assert fleet.removeprefix("--fleet=").split(",")[index] == address


def test_pods_run_as_the_images_user_and_hear_nothing_of_services(pods):
    for pod in pods.values():
        user = "{runAsUser}:{runAsGroup}".format(**pod["spec"]["securityContext"])
        assert dockerfile()["USER"] == [user] and pod["spec"]["enableServiceLinks"] is False


def test_pods_mount_the_secret_files_that_they_name_and_no_others(cluster, pods):
    stored = cluster.get("recsys", "secrets")
    for pod in pods.values():
        volumes = {v["name"]: v["secret"] for v in pod["spec"]["volumes"] if "secret" in v}
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
            mounted = set()
            for mount in container["volumeMounts"]:
                for item in volumes.get(mount["name"], {}).get("items", ()):
                    assert item["key"] in stored[volumes[mount["name"]]["secretName"]]["data"]
                    mounted.add(f"{mount['mountPath']}/{item['path']}")
            values = [argument.rpartition("=")[2] for argument in container.get("args", ())]
            values += [variable.get("value", "") for variable in container.get("env", ())]
            assert mounted == {value for value in values if value.startswith("/etc/")}


def test_services_select_their_pods_and_say_that_they_carry_tls(cluster, pods):
    for name, count in {"ps-shards": 5, "ps-sidecar": 1}.items():
        spec = cluster.get("recsys", "services")[name]["spec"]
        labels = [pod["metadata"]["labels"] for pod in pods.values()]
        assert sum(spec["selector"].items() <= each.items() for each in labels) == count
        (port,) = (port for port in spec["ports"] if port["port"] == 50051)
        assert port["name"] == port["appProtocol"] == "tls"


def test_the_rule_holds_the_alerts(cluster):
    alerts = yaml.safe_load((DEPLOY / "prometheus" / "alerts.yml").read_text())
    assert cluster.get("recsys", "prometheusrules")["ps"]["spec"] == alerts


def test_an_upgrade_may_change_options(cluster):
    cluster.run(*helm("upgrade", image={"tag": "next"}))
    assert ":next" in json.dumps(cluster.get("recsys", "statefulsets")["ps-shard"]["spec"])


@pytest.mark.parametrize(
    ("shards", "cause"),
    [
        ({"count": 4}, "cannot change"),
        ({"count": 5, "capacities": [1, 1, 1, 1, 2]}, "cannot change"),
        ({"count": 5, "capacities": [1, 2]}, "one number for each"),
        ({"count": 5, "cachesize": "1GiB"}, "cachesize"),
    ],
)
def test_an_upgrade_that_would_break_the_fleet_is_refused(cluster, shards, cause):
    refused = cluster.attempt(*helm("upgrade", shards=shards))
    assert refused.returncode and cause in refused.stderr
    assert cluster.get("recsys", "statefulsets")["ps-shard"]["spec"]["replicas"] == 5


@pytest.mark.parametrize("name", ["ps-backup", "ps-mirror"])
def test_ps_inspect_takes_the_arguments_of_the_watcher_and_the_mirror(name):
    (container,) = rendered(**EVERYTHING)["Deployment", name]["spec"]["template"]["spec"][
        "containers"
    ]
    word, *arguments = container["args"]
    parsed = typer.main.get_command(app).commands[word].make_context(word, arguments).params
    assert parsed["watch"] and parsed["all_models"]
    assert parsed["metrics_port"] == container["ports"][0]["containerPort"]
