"""Where responses and conversations are kept."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.schema import setting


@dataclass(frozen=True, kw_only=True)
class StorageSettings:
    """Stored responses and conversations"""

    history_backend: Literal["sqlite", "memory", "none", "postgres", "redis"] = setting(
        "sqlite", "Where history is kept."
    )
    history_path: str | None = setting(
        None, "The SQLite file; by default herder/history.sqlite3 in the user's data folder."
    )
    history_retention_days: float | None = setting(
        None,
        "Days that history is kept; 0 is for ever. By default 30, for `memory` 1, for `postgres` 0.",
        minimum=0,
        maximum=36_500,
    )
    history_memory_max_responses: int = setting(10_000, "Responses that `memory` keeps.", minimum=1)
    history_memory_max_items: int = setting(100_000, "Conversation items that `memory` keeps.", minimum=1)
    history_memory_retention_secs: float | None = setting(
        None, "Retention for `memory`, in seconds; it wins over --history-retention-days.", minimum=0
    )
    postgres_db_url: str | None = setting(
        None, "postgresql://USER:PASSWORD@HOST:PORT/DATABASE", variables=("POSTGRES_DB_URL",)
    )
    postgres_pool_max: int = setting(
        16, "Most connections to PostgreSQL.", minimum=1, variables=("POSTGRES_POOL_MAX",)
    )
    postgres_op_timeout_secs: float = setting(
        5,
        "A call of PostgreSQL that takes longer is a 503.",
        minimum=0.01,
        maximum=86_400,
        variables=("POSTGRES_OP_TIMEOUT_SECS",),
    )
    redis_url: str | None = setting(
        None, "redis://USER:PASSWORD@HOST:PORT/NUMBER, or rediss:// for TLS.", variables=("REDIS_URL",)
    )
    redis_pool_max: int = setting(16, "Most connections to Redis.", minimum=1, variables=("REDIS_POOL_MAX",))
    redis_retention_days: float | None = setting(
        None,
        "Retention for `redis`; -1 is for ever. It wins over --history-retention-days.",
        minimum=-1,
        maximum=36_500,
        variables=("REDIS_RETENTION_DAYS",),
    )
    redis_op_timeout_secs: float = setting(
        5, "A call of Redis that takes longer is a 503.", minimum=0.01, variables=("REDIS_OP_TIMEOUT_SECS",)
    )
    schema_config: str | None = setting(
        None, "A YAML file that names the tables, columns and keys of history."
    )
    storage_context_headers: tuple[str, ...] = setting(
        (), "HEADER=KEY: save that request header under KEY with the records that the request stores."
    )
