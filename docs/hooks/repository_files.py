"""An MkDocs hook that makes a page of each file outside docs/ that the manual links to.

So a link such as `../examples/dlrm_train.py` works in a checkout and on the site alike.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[2]
OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+)\)")
LANGUAGES = {".py": "python", ".h": "cpp", ".proto": "protobuf", ".yaml": "yaml", ".yml": "yaml"}


def on_files(files: Files, config: Any) -> Files:
    linked = {
        path
        for page in (ROOT / "docs").glob("*.md")
        for path in OUTSIDE_LINK.findall(page.read_text())
    }
    for path in sorted(linked):
        if (source := ROOT / path).is_file():  # a strict build reports any other link as broken
            code = f"````{LANGUAGES.get(source.suffix, 'text')}\n{source.read_text()}````"
            content = f"---\nsearch: {{exclude: true}}\n---\n# {source.name}\n\n`{path}`\n\n{code}"
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(
                File.generated(config, f"source/{path}.md", content=content, inclusion=hidden)
            )
    changelog = (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=changelog))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    at_top = "/" not in page.file.src_uri
    return OUTSIDE_LINK.sub(r"](source/\1.md)", markdown) if at_top else markdown
