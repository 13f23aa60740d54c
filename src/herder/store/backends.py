"""From the settings to a store. A database's driver is imported only if it is chosen."""

import logging

from herder.core.errors import SetupError
from herder.core.extras import require_extra
from herder.settings.storage import StorageSettings
from herder.store.backend import Backend
from herder.store.base import Store
from herder.store.layout import FLAG, Layout
from herder.store.layout_file import read_layout
from herder.store.memory import MemoryBackend
from herder.store.sql.backend import SqlBackend
from herder.store.sql.sqlite import Sqlite, default_path

log = logging.getLogger(__name__)

DAY_SECS = 86_400
LOCAL_TIMEOUT_SECS = 10.0


def store_for(settings: StorageSettings) -> Store:
    """Touches no database. Raises `SetupError` if the settings cannot work."""
    for name, flag, value in (
        ("sqlite", "--history-path", settings.history_path),
        ("postgres", "--postgres-db-url", settings.postgres_db_url),
        ("redis", "--redis-url", settings.redis_url),
    ):
        if value and settings.history_backend != name:
            log.warning("%s has no effect without --history-backend %s", flag, name)
        elif not value and settings.history_backend == name != "sqlite":
            raise SetupError(f"--history-backend {name} needs {flag}")
    backend, timeout_secs = backend_for(settings)
    return Store(backend, timeout_secs=timeout_secs, retention_secs=retention_secs(settings))


def backend_for(settings: StorageSettings) -> tuple[Backend | None, float]:
    """The backend, and the seconds that one call of it may take."""
    layout = _layout(settings)
    match settings.history_backend:
        case "sqlite":
            database = Sqlite(settings.history_path or default_path(), LOCAL_TIMEOUT_SECS, layout)
            return SqlBackend(database), LOCAL_TIMEOUT_SECS
        case "memory":
            bounds = settings.history_memory_max_responses, settings.history_memory_max_items
            return MemoryBackend(*bounds), LOCAL_TIMEOUT_SECS
        case "postgres":
            require_extra("postgres")
            from herder.store.sql.postgres import Postgres

            timeout = settings.postgres_op_timeout_secs
            return SqlBackend(
                Postgres(settings.postgres_db_url or "", settings.postgres_pool_max, timeout, layout)
            ), timeout
        case "redis":
            require_extra("redis")
            from herder.store.redis.backend import RedisBackend

            timeout = settings.redis_op_timeout_secs
            return RedisBackend(settings.redis_url or "", settings.redis_pool_max, timeout, layout), timeout
        case "none":
            return None, 0


def _layout(settings: StorageSettings) -> Layout:
    if not settings.schema_config:
        return Layout()
    if settings.history_backend in ("memory", "none"):
        log.warning("%s has no effect with --history-backend %s", FLAG, settings.history_backend)
        return Layout()
    return read_layout(settings.schema_config, has_columns=settings.history_backend != "redis")


def retention_secs(settings: StorageSettings) -> float:
    """Zero keeps records for ever. A backend's own flag wins over the general one."""
    backend, days = settings.history_backend, settings.history_retention_days
    if backend == "memory" and settings.history_memory_retention_secs is not None:
        return settings.history_memory_retention_secs
    if backend == "redis" and settings.redis_retention_days is not None:
        days = max(settings.redis_retention_days, 0)
    if days is None:
        days = {"sqlite": 30, "redis": 30, "memory": 1}.get(backend, 0)
    return days * DAY_SECS
