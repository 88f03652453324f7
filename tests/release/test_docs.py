import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.pages import blocks
from tests.support.deployments import tool

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page, language="python"):
    return blocks(language, page.read_text())


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow
def test_the_code_samples_run(page, server, tmp_path):
    (folder := tmp_path / "reader").mkdir()
    (folder / "page.py").write_text("\n".join(samples(page)))
    result = subprocess.run(
        [sys.executable, "page.py"],
        cwd=folder,
        env={**os.environ, "PS_ADDRESS": server.address},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.slow
def test_the_grpcurl_sample_gives_the_answer_that_is_shown(server):
    page, folders = (
        ROOT / "docs/lookups.md",
        [Path(p).parent for p in (sys.executable, tool("grpcurl"))],
    )
    path = os.pathsep.join(map(str, [*folders, os.environ["PATH"]]))
    env = {**os.environ, "PS_ADDRESS": server.address, "PATH": path}
    subprocess.run([sys.executable, "-c", "\n".join(samples(page))], env=env, check=True)
    answer = json.loads(subprocess.check_output(["sh", "-ec", *samples(page, "sh")], env=env))
    assert [table["schema"]["name"] for table in answer.pop("tables")] == ["user", "item"]
    assert answer.pop("snapshot")["name"] == "good"
    assert answer == json.loads(*samples(page, "json"))


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


def is_written(page):
    """False for a generated page, whose anchors the site's build checks."""
    return page.parent.name != "reference"


def test_links_within_the_project_lead_somewhere():
    links = [
        (page.name, page.parent / (path or page.name), anchor)
        for page in (*PAGES, ROOT / "CHANGELOG.md")
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text())
    ]
    broken = [
        (source, target.name, anchor)
        for source, target, anchor in links
        if not target.exists() or (anchor and is_written(target) and anchor not in anchors(target))
    ]
    assert links and broken == []


def test_every_page_that_the_source_names_exists():
    found = subprocess.check_output(
        ["git", "grep", "-hoE", r"\bdocs/[a-z_/-]+\.md", "--", ":!tests/release"],
        cwd=ROOT,
        text=True,
    )
    assert [name for name in set(found.split()) if not (ROOT / name).exists()] == []
