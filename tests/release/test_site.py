"""The manual as a site. It is built strictly, so a broken link or anchor fails every test here."""

import re
import subprocess
import sys

import pytest

from tests.release.pages import DOCS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    built = subprocess.run(command, cwd=DOCS.parent, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr[-3000:]
    return folder


def test_no_page_or_style_loads_anything_from_another_host(site):
    loads = re.compile(
        r"""(?:\bsrc=|<link[^>]*\bhref=|url\(|@import )["']?((?:https?:)?//[^"')]*)"""
    )
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert files and [url for file in files for url in loads.findall(file.read_text())] == []


def test_the_reference_has_every_flag_that_a_release_promised(site):
    promised = re.findall(
        r"^(ps-(?:inspect|server|valkey)) (?:[a-z -]+ )?(--[a-z-]+)$",
        (DOCS.parent / "tests/release/surface.txt").read_text(),
        re.MULTILINE,
    )
    pages = {name: (site / "reference" / f"{name}.html").read_text() for name, _ in promised}
    assert len(pages) == 3
    assert [pair for pair in promised if f"<code>{pair[1]}</code>" not in pages[pair[0]]] == []


@pytest.mark.parametrize(
    "name",
    [
        "ps_client.Client.get_many",
        "ps_client.errors.FencedError",
        "serving_hooks.follow",
        "trainer_hooks.Stream.end_step",
    ],
)
def test_the_reference_describes_a_public_name(site, name):
    assert f'id="{name}"' in (site / "reference" / f"{name.split('.')[0]}.html").read_text()
