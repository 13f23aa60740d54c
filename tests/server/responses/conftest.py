from tests.store.servers import backend, postgres_server, redis_server, storage  # noqa: F401
