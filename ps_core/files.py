"""Writing and renaming files so that they survive a crash."""

import os
from pathlib import Path


def sync_path(path: Path) -> None:
    """Force a file, or the names in a directory, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename_durably(draft: Path, path: Path) -> None:
    """Give a finished file or folder its name, so that after a crash it is complete or absent."""
    for written in (*(draft.rglob("*") if draft.is_dir() else ()), draft):
        sync_path(written)
    draft.replace(path)
    sync_path(path.parent)


def write_durably(path: Path, text: str, draft: Path | None = None) -> None:
    """Replace a small file, so that a crash leaves its old contents or its new."""
    draft = draft or path.with_name(path.name + ".tmp")
    draft.write_text(text, encoding="utf-8")
    rename_durably(draft, path)
