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
    postgres_db_url: str | None = setting(None, "postgresql://USER:PASSWORD@HOST:PORT/DATABASE")
    postgres_pool_max: int = setting(16, "Most connections to PostgreSQL.", minimum=1)
    postgres_op_timeout_secs: float = setting(
        5, "A call of PostgreSQL that takes longer is a 503.", minimum=0.01, maximum=86_400
    )
    redis_url: str | None = setting(None, "redis://USER:PASSWORD@HOST:PORT/NUMBER, or rediss:// for TLS.")
    redis_pool_max: int = setting(16, "Most connections to Redis.", minimum=1)
    redis_retention_days: float | None = setting(
        None,
        "Retention for `redis`; -1 is for ever. It wins over --history-retention-days.",
        minimum=-1,
        maximum=36_500,
    )
    redis_op_timeout_secs: float = setting(5, "A call of Redis that takes longer is a 503.", minimum=0.01)
    storage_context_headers: tuple[str, ...] = setting(
        (), "HEADER=KEY: save that request header under KEY with the records that the request stores."
    )
