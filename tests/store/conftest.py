import contextlib

import pytest

from herder.settings.storage import StorageSettings
from herder.store.backends import backend_for
from herder.store.base import Store
from tests.store.servers import PATIENCE, backend, postgres_server, redis_server, storage  # noqa: F401


@pytest.fixture
async def open_store(storage):  # noqa: F811
    """Opens stores on one database, as the replicas of a gateway do."""
    async with contextlib.AsyncExitStack() as stack:

        async def open_one(*, timeout_secs=PATIENCE, retention_secs=0, lease_secs=600, **settings):
            patient = {"postgres_op_timeout_secs": PATIENCE, "redis_op_timeout_secs": PATIENCE}
            database, _ = backend_for(StorageSettings(**storage | patient | settings))
            store = Store(
                database, timeout_secs=timeout_secs, retention_secs=retention_secs, lease_secs=lease_secs
            )
            store.database = database
            stack.push_async_callback(store.close)
            await store.start()
            return store

        yield open_one


@pytest.fixture
async def store(open_store):
    return await open_store()


@pytest.fixture
def server(request, backend, storage):  # noqa: F811
    return request.getfixturevalue(f"{backend}_server")
