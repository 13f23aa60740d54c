"""A request is freed when it ends. In a reference cycle it would keep its prompt and media for minutes."""

import gc
import uuid

import pytest

from herder.core.call import Call
from tests.server.responses.agent import RESPONSES
from tests.server.rig import HELLO, eventually
from tests.server.split.fleets import open_fleet

FLEETS = pytest.mark.parametrize(
    ("name", "topology"),
    [
        *((name, "single") for name in ("vllm-http", "vllm-grpc", "vllm-zmq")),
        *((name, "pd") for name in ("vllm-grpc", "sglang-http", "tokenspeed-grpc")),
    ],
)


@pytest.fixture
def marked():
    """The headers of a request that can be found again, while no collection runs."""
    gc.disable()
    yield {"x-request-id": uuid.uuid4().hex}
    gc.enable()


def is_kept(marked):
    return any(type(each) is Call and each.id == marked["x-request-id"] for each in gc.get_objects())


@FLEETS
async def test_an_answered_request_is_freed(rig, marked, name, topology):
    client = (await open_fleet(rig, name, topology)).client
    bodies = {
        "/v1/chat/completions": {"messages": HELLO},
        "/v1/messages": {"messages": HELLO, "max_tokens": 4},
        RESPONSES: {"input": "hello"},
    }

    for path, body in bodies.items():
        for stream in (False, True):
            reply = await client.post(path, {"model": "sim", "stream": stream, **body}, headers=marked)
            assert reply.status == 200

    await eventually(lambda: not is_kept(marked))


@FLEETS
async def test_a_request_that_was_tried_again_is_freed(rig, marked, name, topology):
    fleet = await open_fleet(rig, name, topology)
    if name == "vllm-http":
        fleet.workers[0].die_after(None, times=2)  # The first is sent again below the attempt loop.
    else:
        fleet.workers[0].fail(503)

    assert (await fleet.client.chat(marked)).status == 200

    await eventually(lambda: not is_kept(marked))


@pytest.mark.parametrize("name", ["vllm-http", "vllm-grpc"])
async def test_a_request_that_failed_is_freed(rig, marked, name):
    fleet = await open_fleet(rig, name, "single", disable_health_check=True)
    fleet["regular"].fail(400)

    assert (await fleet.client.chat(marked)).status == 400
    await fleet["regular"].stop()
    assert (await fleet.client.chat(marked)).status == 503

    await eventually(lambda: not is_kept(marked))


@FLEETS
async def test_a_request_whose_client_left_is_freed(rig, marked, name, topology):
    fleet = await open_fleet(rig, name, topology)
    client, body = fleet.client, {"model": "sim", "messages": HELLO, "stream": True}
    fleet.answering[0].hold(after=2)

    async with client.session.post(f"{client.url}/v1/chat/completions", json=body, headers=marked) as reply:
        assert is_kept(marked)
        reply.close()

    await eventually(lambda: not is_kept(marked))


async def test_a_followed_background_response_is_freed(rig, marked):
    client = (await open_fleet(rig, "vllm-grpc", "single")).client
    body = {"input": "hello", "background": True, "stream": True}

    assert "response.completed" in (await client.post(RESPONSES, body, headers=marked)).raw

    await eventually(lambda: not is_kept(marked))
