"""`ObjectStore`: the four things that backups need of a bucket, and a folder that does the same."""

import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ps_core.errors import (
    AccessDeniedError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from ps_core.files import sync_path

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_BUCKET_SCHEMES = ("s3", "gs", "az")


class Entry(NamedTuple):
    size: int
    time: float
    """When it was written, by the store's clock."""


class ObjectStore(ABC):
    """Thread-safe. A key is "FOLDER/NAME"."""

    url: str

    @abstractmethod
    def create(self, key: str, data: memoryview) -> bool:
        """Write all of it or nothing, durably. False if the key is taken, which then stays."""

    @abstractmethod
    def read(self, key: str) -> memoryview:
        """Raises `NotFoundError` if it is absent."""

    @abstractmethod
    def entries(self, folder: str) -> dict[str, Entry]:
        """By key."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Some may be absent."""

    def where(self, key: str) -> str:
        return repr(f"{self.url}/{key}")


def local_path(url: str) -> Path | None:
    """None if it is the URL of a bucket."""
    if not url.strip():
        raise InvalidInputError("the URL or path is empty; give one")
    if not (match := _URL.fullmatch(url)):
        return Path(url)
    scheme, rest = match[1].lower(), match[2]
    if scheme in _BUCKET_SCHEMES:
        if not rest.partition("/")[0] or re.search(r"^[^/]*@|[?#]", rest):
            # The URL is not repeated, since it may hold a secret.
            raise InvalidInputError(
                f"write the URL as {scheme}://BUCKET/FOLDER, and give keys and options in the "
                "environment"
            )
        return None
    if scheme != "file":
        raise InvalidInputError(
            f"{scheme}:// is not supported; give a path, or a file://, s3://, gs:// or az:// URL"
        )
    if not rest.removeprefix("localhost").startswith("/"):
        raise InvalidInputError(f"{url!r} names a host; write file:///FULL/PATH, or a plain path")
    return Path(unquote(rest.removeprefix("localhost")))


def open_store(url: str, patience: float) -> ObjectStore:
    """A request to a bucket is tried again for `patience` seconds. Nothing is touched yet."""
    path = local_path(url)
    return _Bucket(url, patience) if path is None else _Folder(path)


class _Folder(ObjectStore):
    """obstore's own never syncs, and hides the drafts that a killed writer leaves."""

    def __init__(self, path: Path) -> None:
        self.url, self._root = str(path), path.absolute()

    def create(self, key: str, data: memoryview) -> bool:
        path = self._root / key
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
        with self._translated("write", key):
            _make_folder(path.parent)
            try:
                draft.write_bytes(data)
                sync_path(draft)
                os.link(draft, path)  # which, unlike a rename, fails if the name is taken
            except FileExistsError:
                return False
            finally:
                draft.unlink(missing_ok=True)
            sync_path(path.parent)
        return True

    def read(self, key: str) -> memoryview:
        with self._translated("read", key):
            try:
                return memoryview((self._root / key).read_bytes())
            except FileNotFoundError:
                raise NotFoundError(f"{self.where(key)} is missing") from None

    def entries(self, folder: str) -> dict[str, Entry]:
        found = {}
        with self._translated("list", folder), suppress(FileNotFoundError):
            for path in list((self._root / folder).iterdir()):
                with suppress(FileNotFoundError):  # another backup has just deleted it
                    status = path.stat()
                    found[f"{folder}/{path.name}"] = Entry(status.st_size, status.st_mtime)
        return found

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with self._translated("delete", key):
                (self._root / key).unlink(missing_ok=True)
        # So that no power cut brings back a manifest whose parts are deleted next.
        for folder in {(self._root / key).parent for key in keys}:
            sync_path(folder)

    @contextmanager
    def _translated(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnavailableError(
                f"cannot {verb} {self.where(key)} ({error.strerror}); check the folder's path, "
                "permissions and free space"
            ) from None


def _make_folder(path: Path) -> None:
    if not path.exists():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_path(path.parent)


class _Bucket(ObjectStore):
    def __init__(self, url: str, patience: float) -> None:
        from obstore.store import from_url  # a folder does without it

        scheme, _, rest = url.partition("://")
        self.url = f"{scheme.lower()}://{rest.rstrip('/')}"
        with self._translated("open", ""):
            retries = {"retry_timeout": timedelta(seconds=patience)}
            self._store = from_url(self.url, retry_config=retries)  # type: ignore[call-overload]

    def create(self, key: str, data: memoryview) -> bool:
        from obstore.exceptions import AlreadyExistsError

        with self._translated("write", key):
            try:
                self._store.put(key, data, mode="create", use_multipart=False)
            except AlreadyExistsError:
                return False
        return True

    def read(self, key: str) -> memoryview:
        with self._translated("read", key):
            return memoryview(self._store.get(key).bytes())

    def entries(self, folder: str) -> dict[str, Entry]:
        with self._translated("list", folder):
            return {
                each["path"]: Entry(each["size"], each["last_modified"].timestamp())
                for page in self._store.list(folder)
                for each in page
            }

    def delete(self, keys: Sequence[str]) -> None:
        # Azure and GCS refuse a key that is absent. Then another backup is deleting them too.
        if keys:
            with suppress(NotFoundError), self._translated("delete", keys[0]):
                self._store.delete(list(keys))

    @contextmanager
    def _translated(self, verb: str, key: str) -> Iterator[None]:
        from obstore import exceptions

        try:
            yield
        except FileNotFoundError:
            raise NotFoundError(f"{self.where(key)} is missing, or its bucket is") from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            said = " ".join(str(error).partition("\n\nDebug source")[0].split())[:600]
            denied = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
            raise (AccessDeniedError if isinstance(error, denied) else UnavailableError)(
                f"cannot {verb} {self.where(key)} ({said}); check that the bucket exists, and the "
                "endpoint, region and keys in the environment"
            ) from None
