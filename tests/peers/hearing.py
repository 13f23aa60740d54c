"""What one peer hears of another's requests, which takes a moment."""

import asyncio

from tests.server.rig import eventually


async def heard_by(peer, workers, request):
    """The request's reply, once `peer` has heard where it went, and that it ended."""

    async def is_loaded():
        return any(await peer.loads())

    for worker in workers:
        worker.hold()
    task = asyncio.create_task(request)
    await eventually(is_loaded)
    for worker in workers:
        worker.release()
    reply = await task
    await peer.until_loads(*[0] * len(workers))
    return reply
