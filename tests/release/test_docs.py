import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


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


def test_links_within_the_project_lead_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
