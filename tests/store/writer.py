"""Stores responses until it is killed, and prints the id of each once it is finished."""

import asyncio
import json
import sys

from herder.settings.storage import StorageSettings
from herder.store.backends import backend_for
from herder.store.base import Store
from tests.store.samples import CALL, save


async def main(settings, lease_secs):
    backend, _ = backend_for(StorageSettings(**settings))
    store = Store(backend, timeout_secs=120, retention_secs=0, lease_secs=lease_secs)
    await store.start()
    await store.create_response(CALL, "unfinished", b"1", [])

    async def write(lane):
        for turn in range(2000):
            await save(store, f"{lane}{turn}")
            print(f"{lane}{turn}", flush=True)

    async with asyncio.timeout(120):
        await asyncio.gather(*map(write, "abcd"))


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1]), float(sys.argv[2])))
