"""Connects to a Valkey or Redis server, as a cluster if it is part of one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from ps_core.errors import AccessDeniedError, InvalidInputError

VALKEY_ERRORS = (redis.RedisError, RedisClusterException)
DENIED_ERRORS = (redis.AuthenticationError, redis.exceptions.NoPermissionError)

_TIMEOUT_SECONDS = 10.0


def connect(urls: Sequence[str], password_file: Path | None = None) -> Any:
    """Ask each node in turn. Errors never quote a URL, which may hold a password."""
    options: dict[str, Any] = {
        "socket_timeout": _TIMEOUT_SECONDS,
        "socket_connect_timeout": _TIMEOUT_SECONDS,
        "protocol": 2,
    }
    if password_file:
        try:
            options["password"] = password_file.read_text().strip()
        except (OSError, UnicodeError) as error:
            raise InvalidInputError(f"cannot read the Valkey password file: {error}") from None
    failure: Exception = InvalidInputError("give the --url of a Valkey or Redis node")
    for url in map(_checked, urls):
        try:
            node = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **options)
            about = node.info()
            if not about.get("cluster_enabled") and about["role"] == "master":
                return node
            node.close()
            if about.get("cluster_enabled"):
                return redis.RedisCluster.from_url(url, **options)
            failure = redis.ReadOnlyError("the node is a replica; give its primary's --url too")
        except DENIED_ERRORS as error:
            raise denied(error) from None
        except VALKEY_ERRORS as error:
            failure = error
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"the Valkey URL has a bad option: {error}") from None
    raise failure


def denied(error: Exception) -> AccessDeniedError:
    return AccessDeniedError(
        f"Valkey refused access: {str(error)[:200]}; check the user, its password and its ACL"
    )


def _checked(url: str) -> str:
    url = "redis" + url.removeprefix("valkey") if url.startswith("valkey") else url
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InvalidInputError(
            "a Valkey URL is redis://[USER@]HOST:PORT, or rediss://... for TLS, and this is not"
        )
    return url
