"""The files of deploy/, checked by the tools that will read them."""

import json
import re
import shutil
import subprocess
import tomllib

import pytest
import yaml

from tests.support.deployments import CHART, DEPLOY, ROOT, run, tool

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_every_file_names_the_image_of_this_version():
    files = [DEPLOY / "Dockerfile", DEPLOY / "compose.yaml", *DEPLOY.glob("kubernetes/*")]
    for path in files:
        tags = re.findall(r"raw-embedding-streaming:(\S+)", path.read_text())
        assert set(tags) == {PROJECT["project"]["version"]}, path
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == PROJECT["project"]["version"]


def test_the_build_context_has_all_that_the_wheel_needs_and_no_secret():
    lines = (DEPLOY / "Dockerfile.dockerignore").read_text().splitlines()
    included = {line[1:] for line in lines if line.startswith("!")}
    project, wheel = PROJECT["project"], PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert {*wheel["packages"], project["readme"], *project["license-files"]} <= included
    assert "*" in lines and "deploy" not in included
    assert all((ROOT / path).exists() for path in included)


@pytest.mark.slow
def test_compose_accepts_its_file_and_every_mounted_path_exists():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            if subprocess.run([*command, "version"], capture_output=True).returncode == 0:
                break
    else:
        tool("docker-compose")  # which skips, or fails in CI
    config = yaml.safe_load(run(*command, "-f", DEPLOY / "compose.yaml", "config"))
    assert set(config["services"]) == {"ps-server", "prometheus", "grafana"}
    for service in config["services"].values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        binds = [volume["source"] for volume in service["volumes"] if volume["type"] == "bind"]
        assert all((DEPLOY / source).exists() for source in binds)


@pytest.mark.slow
def test_prometheus_accepts_its_configuration():
    assert "SUCCESS" in run(
        tool("promtool"), "check", "config", DEPLOY / "prometheus/prometheus.yml"
    )


@pytest.mark.slow
def test_every_alert_fires_in_its_unit_test_and_is_explained():
    tests = DEPLOY / "prometheus" / "alerts.test.yml"
    run(tool("promtool"), "test", "rules", tests)
    alerts = set(re.findall(r"- alert: (\w+)", tests.with_name("alerts.yml").read_text()))
    checks = [
        c for test in yaml.safe_load(tests.read_text())["tests"] for c in test["alert_rule_test"]
    ]
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == alerts
    assert set(re.findall(r"`(Ps[A-Z]\w+)`", (ROOT / "docs/monitoring.md").read_text())) == alerts


@pytest.mark.slow
def test_the_dashboards_queries_parse(tmp_path):
    panels = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    rules = [
        {"record": f"query_{index}", "expr": query.replace("$__rate_interval", "1m")}
        for index, query in enumerate(queries)
    ]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    said = run(tool("promtool"), "check", "rules", tmp_path / "rules.yml")
    assert f"{len(queries)} rules found" in said


@pytest.mark.slow
def test_systemd_accepts_the_unit_and_finds_it_confined(tmp_path):
    analyze, unit = tool("systemd-analyze"), tmp_path / "ps-server.service"
    text = (DEPLOY / "systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/ps-server/bin/ps-server", tool("ps-server")))
    assert unit.name not in run(analyze, "verify", unit)
    assert "OK" in run(analyze, "security", "--offline=true", "--threshold=15", unit)
