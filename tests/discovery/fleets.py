"""What a gateway has discovered, as its admin routes and its log show it."""

from herder.engines.urls import parse_worker_url
from tests.server.rig import eventually


def port_of(listed):
    return parse_worker_url(listed["url"]).port


async def until_fleet(client, *workers):
    """Waits until it has these simulated workers, all ready, and no others. Gives them in that order."""
    ports, listed = [worker.port for worker in workers], []

    async def reached():
        listed[:] = await client.workers()
        ready = all(each["status"] == "ready" for each in listed)
        return ready and sorted(map(port_of, listed)) == sorted(ports)

    try:
        await eventually(reached)
    except TimeoutError:
        shown = [(each["url"], each["status"]) for each in listed]
        raise AssertionError(f"expected the ports {ports}, but the fleet is {shown}") from None
    return sorted(listed, key=lambda each: ports.index(port_of(each)))


def additions(client):
    return client.metric("smg_discovery_registrations_total", result="success")


async def until_logged(caplog, text):
    try:
        await eventually(lambda: text in caplog.text)
    except TimeoutError:
        raise AssertionError(f"{text!r} is not in the log:\n{caplog.text}") from None


async def until_answering(client, **fields):
    """A gRPC worker is ready a moment before its tokenizer is."""

    async def answered():
        reply = await client.chat(**fields)
        return reply.status == 200 and reply

    return await eventually(answered)
