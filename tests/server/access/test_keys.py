import asyncio
import socket
from unittest.mock import Mock

import pytest
from aiohttp.test_utils import make_mocked_request

from herder import Gateway, GatewaySettings
from herder.core.call import Call
from herder.core.errors import HerderError, SetupError
from herder.core.metrics import Metrics
from herder.core.reloader import Reloader
from herder.plugins.hooks import Hooks
from herder.server.access.guard import Guard
from herder.server.front import Front
from herder.server.listener import serving, url_of
from herder.server.visit import Access, Route

TENANTS = ("red:red-key", " blue : blue:key ", "red:next-red-key")


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def mirror(rig, **settings):
    """A client of a route that answers with its call's tenant and storage context."""

    async def show(visit):
        await visit.body()
        visit.json([visit.call.tenant, visit.call.storage_context])

    given, listening = GatewaySettings(**settings), socket.create_server(("127.0.0.1", 0))
    url = url_of(listening)
    handler = Front(given, Metrics(()), Reloader(), Hooks({})).handler(
        [Route("POST", "/", show, Access.CLIENT)]
    )
    await rig.stack.enter_async_context(serving(handler, listening, given))
    return await rig.client(url)


async def test_each_request_has_its_own_tenant_and_context(rig):
    headers = ("X-User=user", " x-team = team")
    client = await mirror(rig, api_key="admin", tenant_api_key=TENANTS, storage_context_headers=headers)
    keys = {"admin": "", "red-key": "red", "next-red-key": "red", "blue:key": "blue"}
    cases = list(enumerate([*keys] * 10))

    replies = await asyncio.gather(
        *(
            client.post("/", {}, headers={"x-api-key": key, "x-user": f"u{n}", "x-team": ""})
            for n, key in cases
        )
    )

    assert [reply.data for reply in replies] == [[keys[key], {"user": f"u{n}"}] for n, key in cases]


@pytest.mark.parametrize(
    ("api_key", "headers", "statuses"),
    [
        ("admin", bearer("admin"), [200, 200]),
        ("admin", bearer("red-key"), [200, 403]),
        ("admin", bearer("red:red-key"), [401, 401]),
        ("admin", {}, [401, 401]),
        (None, {}, [401, 200]),
        (None, bearer("red-key"), [200, 403]),
        (None, {"x-forwarded-for": "192.0.2.1"}, [401, 403]),
    ],
)
async def test_who_may_call_client_and_admin_routes(rig, api_key, headers, statuses):
    client = await rig.gateway(api_key=api_key, tenant_api_key=TENANTS)

    replies = [
        await client.get(path, headers=headers) for path in ("/v1/models/none", "/workers", "/liveness")
    ]

    assert [200 if reply.status in (404, 503) else reply.status for reply in replies[:2]] == statuses
    assert replies[2].status == 200


@pytest.mark.parametrize(
    ("address", "allowed"),
    [
        ("::1", True),
        ("::ffff:127.0.0.1", True),
        ("192.0.2.1", False),
        ("::ffff:192.0.2.1", False),
        ("", False),
    ],
)
async def test_without_an_admin_key_admin_routes_answer_loopback_only(address, allowed):
    transport = Mock(get_extra_info=lambda name, default=None: (address, 1) if name == "peername" else None)
    request = make_mocked_request("GET", "/workers", transport=transport)
    guard, call = Guard(GatewaySettings(tenant_api_key=TENANTS), Reloader()), Call(id="")

    if allowed:
        await guard.admit_admin(request, call)
        assert call.account == "loopback"
    else:
        with pytest.raises(HerderError, match="only callers on the gateway's machine"):
            await guard.admit_admin(request, call)


async def test_a_tenants_key_does_not_reach_a_worker(rig):
    worker = await rig.worker("http")
    client = await rig.gateway(worker, tenant_api_key=TENANTS)

    for headers in (bearer("red-key"), {"x-api-key": "red-key"}):
        assert (await client.chat(headers, max_tokens=1)).status == 200

    assert len(worker.calls) == 2
    assert "red-key" not in str([dict(call.headers) for call in worker.calls])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tenant_api_key": ("a:b", "hunter2")}, "TENANT:KEY, and entry 2 is not"),
        ({"tenant_api_key": (":hunter2",)}, "entry 1 is not"),
        ({"tenant_api_key": ("hunter2: ",)}, "entry 1 is not"),
        ({"tenant_api_key": ("a:hunter2", "b: hunter2")}, "entry 2 has the same key as an earlier entry"),
        ({"tenant_api_key": ("a:hunter2",), "api_key": "hunter2"}, "same key as --api-key"),
        ({"storage_context_headers": ("x-user",)}, "takes HEADER=KEY"),
        ({"storage_context_headers": ("x user=a",)}, "takes HEADER=KEY"),
        ({"storage_context_headers": ("a=user", "b=user")}, "two headers as 'user'"),
        ({"storage_context_headers": ("Authorization=who",)}, "would store the clients' credentials"),
    ],
)
def test_bad_entries_are_refused_without_their_keys(settings, message):
    with pytest.raises(SetupError, match=message) as refusal:
        Gateway(GatewaySettings(**settings))
    assert "hunter2" not in str(refusal.value)
