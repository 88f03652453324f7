"""The dashboard, the alerts and the docs, held against what real processes expose."""

import contextlib
import json
import re
from collections import defaultdict

import prometheus_client
import pytest
import torch
import yaml
from prometheus_client.parser import text_string_to_metric_families

import serving_hooks
import trainer_hooks
from ps_client import Client, errors
from ps_core import key_tables, limits
from tests.support.backups import start_backup
from tests.support.copies import start_mirror
from tests.support.deployments import DEPLOY, ROOT
from tests.support.metrics import scrape
from tests.support.raw import RawWriter, raw_stub
from tests.support.servers import ServerProcess, free_port, wait_until
from tests.support.valkey import FollowerProcess, Node

METRIC = re.compile(r"\b(?:ps|process)_\w+")
ADDED_BY_PROMETHEUS = {"job", "instance"}


@pytest.fixture(scope="module")
def exposed(tmp_path_factory):
    """The labels of each metric that has a sample, with a trainer and both followers at work."""
    folder, server_port, valkey_port = tmp_path_factory.mktemp("metrics"), free_port(), free_port()
    with contextlib.ExitStack() as cleanup:
        server = ServerProcess(folder / "data", "--metrics-port", server_port)
        cleanup.callback(server.kill)
        server.start()
        node = Node(folder)
        cleanup.callback(node.kill)
        flags = ["--url", node.url, "--address", server.address, "--metrics-port", valkey_port]
        cleanup.callback(FollowerProcess(folder / "ps-valkey.log", *flags).kill)

        trained, served = (torch.nn.ModuleDict({"t": torch.nn.Embedding(8, 4)}) for _ in range(2))
        stream = trainer_hooks.attach(trained, server.address)
        cleanup.callback(stream.close)
        stream.async_snapshot().result(60)
        replica = serving_hooks.follow(served, server.address)
        cleanup.callback(replica.close)
        replica.wait_for_step(0, timeout=60)
        with Client(server.address) as client, pytest.raises(errors.NotFoundError):
            client.get("absent", [1])
        watching = ["--watch", "--metrics-port", backup_port := free_port()]
        backup = start_backup(folder / "backup.log", client, folder / "backups", *watching)
        cleanup.callback(backup.wait)
        cleanup.callback(backup.kill)

        mirror = ServerProcess(folder / "mirror")
        cleanup.callback(mirror.kill)
        mirroring = start_mirror(server.address, mirror.start().address, mirror_port := free_port())
        cleanup.callback(mirroring.wait)
        cleanup.callback(mirroring.kill)

        def ours():
            return prometheus_client.generate_latest().decode()

        wait_until(lambda: "ps_valkey_lag_steps{" in scrape(valkey_port))
        wait_until(lambda: "ps_replica_lag_steps{" in ours())
        wait_until(lambda: "ps_backup_duration_seconds{" in scrape(backup_port))
        wait_until(lambda: "ps_mirror_lag_seconds{" in scrape(mirror_port))
        texts = [*map(scrape, (server_port, backup_port, mirror_port, valkey_port)), ours()]
    labels = defaultdict(set)
    for family in (family for text in texts for family in text_string_to_metric_families(text)):
        for sample in family.samples:
            labels[sample.name] |= sample.labels.keys()
    return dict(labels)


def queries():
    """Each expression, with the text that names labels of its result."""
    dashboard = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        yield from ((each["expr"], each["legendFormat"]) for each in panel.get("targets", ()))
    yield dashboard["templating"]["list"][-1]["query"], ""
    for group in yaml.safe_load((DEPLOY / "prometheus" / "alerts.yml").read_text())["groups"]:
        yield from ((rule["expr"], rule["annotations"]["summary"]) for rule in group["rules"])


@pytest.mark.slow
def test_every_metric_and_label_in_the_dashboard_and_alerts_exists(exposed):
    for query, legend in queries():
        metrics = METRIC.findall(query)
        assert metrics or query.startswith("up{")
        used = set(re.findall(r"(\w+)=~?\"", query))
        used.update(*(group.split(", ") for group in re.findall(r"by \((.*?)\)", query)))
        used.update(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", legend))
        for metric in metrics:
            assert metric in exposed, query
            assert used <= exposed[metric] | ADDED_BY_PROMETHEUS, query


def test_failed_snapshots_are_counted_by_model_from_zero(start_server):
    server = start_server("--metrics-port", port := free_port())
    with raw_stub(server.address) as stub:
        writers = {model: RawWriter(stub, model) for model in ("good", "bad")}
        writers["bad"].write(cut={"step": 1, "failure": "too much is unsent"})
        text = scrape(port)
        for writer in writers.values():
            writer.leave()
    assert 'ps_server_snapshot_failures_total{model="good"} 0.0' in text
    assert 'ps_server_snapshot_failures_total{model="bad"} 1.0' in text


def test_a_model_of_which_a_shard_has_only_text_keys_does_not_break_its_metrics(start_server):
    """As when keys are set while the shard has lost their table, or the table is being dropped."""
    server = start_server("--metrics-port", port := free_port())
    with Client(server.address, "m") as client, client.writer() as writer:
        writer.declare(key_tables.schemas_for("t")[0])
        writer.flush()
        assert 'ps_server_writers{model="m"} 1.0' in scrape(port)


def test_the_alerts_name_real_errors():
    patterns = re.findall(r'error=~?"(.*?)"', (DEPLOY / "prometheus" / "alerts.yml").read_text())
    named = {name for pattern in patterns for name in pattern.split("|")}
    assert named and named <= vars(errors).keys()


@pytest.mark.slow
def test_the_docs_list_exactly_the_metrics_that_exist(exposed):
    from docs.hooks import reference  # needs the site's tools, which not every environment has

    listed = set(re.findall(r"^`(ps_\w+)`$", reference.metrics(), re.MULTILINE))
    assert listed == {name for name in exposed if name.startswith("ps_")}


def test_the_docs_list_every_limit():
    page = (ROOT / "docs" / "operations.md").read_text()
    section = page.partition("\n## Limits")[2].partition("\n## ")[0]
    for name, value in vars(limits).items():
        if name.isupper() and name not in ("MIB", "BATCH_BYTES", "UNANNOUNCED_BYTES"):
            assert f"| {value:,}" in section or f"| {value / limits.MIB:g} MiB" in section, name
    assert f"{limits.UNANNOUNCED_BYTES:,} bytes need not be announced" in page
