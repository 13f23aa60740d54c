import aiohttp
import pytest

APP = "https://app.example"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"sec-fetch-site": "same-origin", "host": "localhost:8", "origin": "http://localhost:8"}, 200),
        ({"host": "[::1]:8", "origin": "http://[::1]:8"}, 200),
        ({"origin": APP}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "same-site", "origin": "http://127.0.0.1:1"}, 403),
        ({"sec-fetch-site": "same-origin", "host": "app.example", "origin": "http://app.example"}, 403),
        ({"x-forwarded-for": "192.0.2.1"}, 403),
    ],
)
async def test_with_no_key_admin_routes_are_for_this_machine_and_no_other_site(rig, headers, status):
    client = await rig.gateway(cors_allowed_origins=("*",))

    reply = await client.post("/flush_cache", headers=headers)

    assert (reply.status, reply.headers.get("access-control-allow-origin")) == (status, None)


async def test_only_listed_origins_may_call_client_routes(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker, cors_allowed_origins=("HTTPS://App.example:443/",))

    async def preflight(origin):
        asked = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        return await client.send("OPTIONS", "/v1/chat/completions", headers=asked)

    allowed, refused = await preflight(APP), await preflight("https://other.example")
    assert (allowed.status, allowed.headers["access-control-allow-headers"]) == (200, "x-api-key")
    assert (refused.status, refused.headers.get("access-control-allow-origin")) == (405, None)
    for reply in (
        allowed,
        await client.chat({"origin": APP}, stream=True),
        await client.chat({"origin": APP}, n=0),
    ):
        assert (reply.headers["access-control-allow-origin"], reply.headers["vary"]) == (APP, "origin")
    assert (await client.chat({"origin": "https://other.example"})).status == 403
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        await client.session.ws_connect(f"{client.url}/v1/responses", origin="https://other.example")
    assert len(worker.calls) == 1


async def test_a_page_gives_its_key_as_a_subprotocol(rig):
    client = await rig.gateway(api_key="right")
    url = f"{client.url}/v1/responses"

    async with client.session.ws_connect(
        url, protocols=["realtime", "openai-insecure-api-key.right"]
    ) as socket:
        assert not socket.closed
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        await client.session.ws_connect(url, protocols=["openai-insecure-api-key.wrong"])
