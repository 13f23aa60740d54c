"""Whole gateways on each database."""

import asyncio
import urllib.request

import pytest

from tests.server.rig import eventually
from tests.store.samples import LASTING, on
from tests.store.servers import PASSWORD, PATIENCE

RED, BLUE = {"x-api-key": "red-key"}, {"x-api-key": "blue-key"}
SETTINGS = {
    "tenant_api_key": ("red:red-key", "blue:blue-key"),
    "storage_context_headers": ("x-user=user",),
    "postgres_op_timeout_secs": PATIENCE,
    "redis_op_timeout_secs": PATIENCE,
}


def respond(client, headers=RED, **fields):
    return client.post(
        "/v1/responses",
        {"model": "sim", "input": "hello", "max_output_tokens": 16, **fields},
        headers=headers,
    )


@on(*LASTING)
async def test_a_tenants_chain_alternates_between_two_gateways(rig, storage):
    worker = await rig.worker()
    clients = [await rig.gateway(worker, **storage | SETTINGS) for _ in range(2)]
    id, lengths = None, []

    for client in clients * 2:
        reply = await respond(client, previous_response_id=id)
        id = reply.data["id"]
        lengths.append(reply.data["usage"]["input_tokens"])

    assert lengths == sorted(set(lengths))
    assert (await clients[0].get(f"/v1/responses/{id}", headers=RED)).data == reply.data
    assert (await clients[0].get(f"/v1/responses/{id}", headers=BLUE)).status == 404
    assert (await respond(clients[0], BLUE, previous_response_id=id)).status == 404


@on("postgres")
async def test_an_operator_can_query_the_saved_headers(rig, storage, server):
    client = await rig.gateway(await rig.worker(), **storage | SETTINGS)
    conversation = (await client.post("/v1/conversations", {}, headers=RED | {"x-user": "ann"})).data["id"]

    reply = await respond(client, RED | {"x-user": "bob"}, conversation=conversation)

    assert "bob" not in reply.raw
    for table, user in {"conversations": "ann", "responses": "bob", "conversation_items": "bob"}.items():
        query = f"SELECT DISTINCT tenant, context::json ->> 'user' FROM herder_{table}"
        assert server.sql(storage["postgres_db_url"], query) == f"red|{user}"


@on("postgres", "redis")
async def test_without_its_database_a_gateway_starts_and_serves_what_stores_nothing(rig, storage, server):
    with server.stopped():
        client = await rig.gateway(await rig.worker(), **storage | SETTINGS)
        refused = await respond(client)
        assert (await client.chat(RED, max_tokens=2)).status == 200
        assert (await respond(client, store=False)).status == 200

    assert (refused.status, refused.data["error"]["code"]) == (503, "storage_unavailable")
    assert PASSWORD not in refused.raw

    async def stores_again():
        return (await respond(client)).status == 200

    await eventually(stores_again, PATIENCE)


@on("postgres")
@pytest.mark.parametrize("encoding", ["latin-1", "utf-8"])
async def test_a_saved_header_is_valid_text(rig, storage, server, encoding):
    client = await rig.gateway(await rig.worker(), **storage | SETTINGS)
    headers = RED | {"x-user": "José".encode(encoding), "content-type": "application/json"}
    request = urllib.request.Request(client.url + "/v1/conversations", b"{}", headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    await asyncio.to_thread(lambda: direct.open(request, timeout=PATIENCE).close())

    query = "SELECT encode(convert_to(context::json ->> 'user', 'UTF8'), 'hex') FROM herder_conversations"
    assert server.sql(storage["postgres_db_url"], query) == "José".encode().hex()
