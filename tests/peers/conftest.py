from tests.store.servers import postgres_server, redis_server  # noqa: F401
