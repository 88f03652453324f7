"""Connects to a Valkey or Redis server, as a cluster if it is part of one."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from ps_core.errors import AccessDeniedError, ConflictError, InvalidInputError

VALKEY_ERRORS = (redis.RedisError, RedisClusterException)
TIMEOUT_SECONDS = 10.0

_DENIED_ERRORS = (redis.AuthenticationError, redis.exceptions.NoPermissionError)
# redis-py has no class for these. Redis 7.0 and later versions word a script's denial differently.
# The last of each is Kvrocks's: for a wrong password, and for a user's name, as it has no users.
_DENIED_WORDS = ("user executing the script", "ACL failure in script", "Invalid password")
_UNFIT_WORDS = (
    "unknown command",
    "SELECT is not allowed",
    "DB index is out of range",
    "wrong number of arguments",
)


def connect(urls: Sequence[str], password_file: Path | None = None) -> Any:
    """Ask each node in turn. Errors never quote a URL, which may hold a password."""
    options: dict[str, Any] = {
        "socket_timeout": TIMEOUT_SECONDS,
        "socket_connect_timeout": TIMEOUT_SECONDS,
        "protocol": 2,
    }
    if password_file:
        try:
            options["password"] = password_file.read_text("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise InvalidInputError(f"cannot read the Valkey password file: {error}") from None
    failure: Exception = InvalidInputError("give the --url of a Valkey or Redis node")
    for url in map(_checked, urls):
        try:
            node = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **options)
            _refuse_eviction(about := node.info())
            if not about.get("cluster_enabled") and about["role"] == "master":
                return node
            with node:
                if about.get("cluster_enabled"):
                    # `RedisCluster` would report a denial of this as a node that it cannot reach.
                    node.execute_command("CLUSTER", "SLOTS")
                    return _connect_to_cluster(url, options)
            failure = redis.ReadOnlyError("the node is a replica; give its primary's --url too")
        except VALKEY_ERRORS as error:
            raise_if_lasting(error)
            failure = error
        except InvalidInputError:
            raise
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"the Valkey URL has a bad option: {error}") from None
    raise failure


def _connect_to_cluster(url: str, options: dict[str, Any]) -> Any:
    """Each node has its own eviction policy, and a replica may become a primary."""
    with ExitStack() as on_failure:
        cluster = on_failure.enter_context(redis.RedisCluster.from_url(url, **options))
        for node in cluster.get_nodes():
            with suppress(redis.ConnectionError, redis.TimeoutError):  # the others may suffice
                _refuse_eviction(cluster.get_redis_connection(node).info("memory"))
        on_failure.pop_all()
    return cluster


def raise_if_lasting(error: Exception) -> None:
    """Raise our own error for a failure that trying again cannot mend."""
    message = str(error)[:200]
    if isinstance(error, _DENIED_ERRORS) or any(words in message for words in _DENIED_WORDS):
        raise AccessDeniedError(
            f"Valkey refused access: {message}; check the user, its password and its ACL"
        ) from None
    if any(words in message for words in _UNFIT_WORDS):
        raise InvalidInputError(f"Valkey refused a command: {message}; check the --url") from None
    if "WRONGTYPE" in message:
        raise ConflictError(
            "one of the namespace's keys is not a hash; remove it, or give another --namespace"
        ) from None


def _refuse_eviction(about: dict[str, Any]) -> None:
    policy = about.get("maxmemory_policy", "")
    if about.get("maxmemory") and policy.startswith("allkeys"):
        raise InvalidInputError(
            f"with maxmemory-policy {policy}, Valkey drops rows unnoticed when it is full; set "
            "maxmemory-policy noeviction on every node"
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
