"""Connections to Redis or Valkey."""

from urllib.parse import parse_qs, unquote, urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from herder.core.errors import SetupError
from herder.store.urls import bad_url, check_url


def redis_client(url: str, flag: str, pool_size: int, timeout_secs: float) -> Redis:
    check_url(url, flag, "redis", "rediss", "unix")
    _check_database(url, flag)
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=pool_size,
            timeout=None,
            socket_connect_timeout=timeout_secs,
            socket_timeout=2 * timeout_secs,
            retry=Retry(NoBackoff(), 0),  # A write whose answer was lost must not be made twice.
        )
        pool.connection_class(**pool.connection_kwargs)  # Refuses unknown options, without connecting.
    except (ValueError, TypeError):  # Its message may quote the URL.
        raise bad_url(flag, "redis") from None
    return Redis.from_pool(pool)


def _check_database(url: str, flag: str) -> None:
    """The driver takes a path that is no number for database 0, which may be another deployment's."""
    parts = urlsplit(url)
    if parts.scheme != "unix" and "db" not in parse_qs(parts.query):
        try:
            int(unquote(parts.path).strip("/") or 0)
        except ValueError:
            raise SetupError(f"{flag} must name its database by number, as in redis://HOST:PORT/1") from None


def outage_of(error: BaseException) -> str | None:
    """Words for an error of the server or the network, which name no address."""
    if isinstance(error, ResponseError):
        return f"Redis: {str(error)[:200]}"
    return f"Redis: {type(error).__name__}" if isinstance(error, RedisError | OSError) else None
