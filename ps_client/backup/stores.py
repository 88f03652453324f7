"""`ObjectStore`: the four things that backups need of a bucket, and a folder that does the same."""

import os
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

import numpy as np

from ps_core.backoff import backoff
from ps_core.errors import (
    AccessDeniedError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from ps_core.files import sync_path

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_BUCKET_SCHEMES = ("s3", "gs", "az")

_STATUS = re.compile(r"status code: (\d{3})")
_PASSING_STATUSES = ("408", "429", "500", "502", "503", "504")
_PASSING_CODES = re.compile(r"<Code>(RequestTimeout|IncompleteBody|ExpiredToken)</Code>")
"""Failures that S3 gives the status 400, though the same request may succeed."""
_OUTAGE_FACTOR = 2
_FIRST_CONTACT_SECONDS = 10.0
_LONGEST_PAUSE = 5.0

_Result = TypeVar("_Result")


class Entry(NamedTuple):
    size: int
    time: float
    """When it was written, by the store's clock."""


class ObjectStore(ABC):
    """Thread-safe. A key is "FOLDER/NAME"."""

    url: str

    @abstractmethod
    def create(self, key: str, data: memoryview) -> bool:
        """Write all of it or nothing, durably.

        True if the key now holds these bytes. False if it holds others, which then stay.
        """

    @abstractmethod
    def read(self, key: str) -> memoryview:
        """Raises `NotFoundError` if it is absent."""

    @abstractmethod
    def entries(self, folder: str) -> dict[str, Entry]:
        """The objects in a folder, by key."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Delete these objects. A key that is absent is no error."""

    def where(self, key: str) -> str:
        return repr(f"{self.url}/{key}")


def local_path(url: str) -> Path | None:
    """The folder that a URL or a path names, or None for a bucket."""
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
    """Nothing is touched yet. A bucket's failed requests are repeated for twice `patience` seconds,
    so that an outage of `patience` seconds is surely outlasted.
    """
    path = local_path(url)
    return _Bucket(url, patience) if path is None else _Folder(path)


class _Folder(ObjectStore):
    """A local folder. obstore's LocalStore never syncs, and hides a killed writer's drafts."""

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
                if not _equal(memoryview(path.read_bytes()), data):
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


def _equal(stored: memoryview, data: memoryview) -> bool:
    """Byte for byte, whichever item type each view has."""
    return np.array_equal(np.frombuffer(stored, np.uint8), np.frombuffer(data, np.uint8))


def _make_folder(path: Path) -> None:
    if not path.exists():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_path(path.parent)


class _Bucket(ObjectStore):
    """It repeats requests itself, since obstore repeats few failures of a create-only put."""

    def __init__(self, url: str, patience: float) -> None:
        from obstore.store import from_url  # a folder does without it

        scheme, _, rest = url.partition("://")
        self.url = f"{scheme.lower()}://{rest.rstrip('/')}"
        self._patience = patience
        self._has_answered = False
        with self._translated("open", ""):
            self._store = from_url(self.url, retry_config={"max_retries": 0})

    def create(self, key: str, data: memoryview) -> bool:
        from obstore.exceptions import AlreadyExistsError

        def put() -> bool:
            with suppress(AlreadyExistsError):
                self._store.put(key, data, mode="create", use_multipart=False)
                return True
            # obstore says the same of a taken key (412), which an earlier attempt of ours may have
            # taken, and of a put that met another one in flight (409) and stored nothing.
            try:
                return _equal(memoryview(self._store.get(key).bytes()), data)
            except FileNotFoundError:
                raise OSError("the store reported a conflict, and holds no such object") from None

        return self._retrying("write", key, put)

    def read(self, key: str) -> memoryview:
        return self._retrying("read", key, lambda: memoryview(self._store.get(key).bytes()))

    def entries(self, folder: str) -> dict[str, Entry]:
        def listed() -> dict[str, Entry]:
            return {
                each["path"]: Entry(each["size"], each["last_modified"].timestamp())
                for page in self._store.list(folder)
                for each in page
            }

        return self._retrying("list", folder, listed)

    def delete(self, keys: Sequence[str]) -> None:
        # Azure and GCS refuse a key that is absent. Then another backup is deleting them too.
        if keys:
            with suppress(NotFoundError):
                self._retrying("delete", keys[0], lambda: self._store.delete(list(keys)))

    def _retrying(self, verb: str, key: str, request: Callable[[], _Result]) -> _Result:
        """Time counts from the first failure, so that a request which stalled uses none of it."""
        pauses, failed_at = backoff(0.05, min(self._patience / 10, _LONGEST_PAUSE)), None
        while True:
            try:
                with self._translated(verb, key):
                    result = request()
            except UnavailableError as error:
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at >= self._seconds_to_retry(str(error)):
                    raise
                time.sleep(next(pauses))
            else:
                self._has_answered = True
                return result

    def _seconds_to_retry(self, failure: str) -> float:
        """obstore gives the HTTP status only in the text of its error."""
        if status := _STATUS.search(failure):
            self._has_answered = True
            if status[1] not in _PASSING_STATUSES and not _PASSING_CODES.search(failure):
                return 0
        if self._has_answered:
            return _OUTAGE_FACTOR * self._patience
        return min(self._patience, _FIRST_CONTACT_SECONDS)  # the endpoint may well be mistyped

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
