"""Each route, with each kind of key. A new route fails here until it is listed."""

import re

from herder import Gateway, GatewaySettings
from tests.server.responses.agent import create

PUBLIC = """
GET /health /liveness /readiness /health_generate /openapi.json /ui /ui/ /ui/static/{name}
"""
CLIENT = """
POST /v1/chat/completions /v1/completions /generate /v1/embeddings /v1/tokenize /v1/detokenize
POST /v1/messages /v1/messages/count_tokens /v1/rerank /rerank /v1/classify /v1/audio/transcriptions
POST /v1/responses /v1/responses/input_tokens /v1/responses/compact /v1/conversations
GET /v1/realtime /v1/responses /v1/models /v1/models/{model:.+} /get_model_info
"""
OWNED = """
GET /v1/responses/{id} /v1/responses/{id}/input_items
GET /v1/conversations/{id} /v1/conversations/{id}/items /v1/conversations/{id}/items/{item}
POST /v1/responses/{id}/cancel /v1/conversations/{id} /v1/conversations/{id}/items
DELETE /v1/responses/{id} /v1/conversations/{id} /v1/conversations/{id}/items/{item}
"""
ADMIN = """
GET /workers /workers/{worker_id} /get_server_info /get_loads /loads /usage /engine_metrics /ui/stats
GET /routing/requests /routing/requests/{request_id:.+}
GET /v1/tokenizers /v1/tokenizers/{tokenizer_id:.+} /v1/tokenizers/{tokenizer_id:.+}/status
POST /workers /workers/{worker_id}/drain /flush_cache /parse/function_call /parse/reasoning
POST /v1/tokenizers /start_profile /stop_profile
PUT /workers/{worker_id}
PATCH /workers/{worker_id}
DELETE /workers/{worker_id} /workers/{worker_id}/drain /v1/tokenizers/{tokenizer_id:.+}
"""
SETTINGS = {
    "tenant_api_key": ("owner:key-owner", "other:key-other"),
    "control_plane_api_keys": ("1:Ops:admin:key-admin", "2:Wall:viewer:key-viewer", "3:App:user:key-user"),
    "api_key": "key-shared",
    "history_backend": "memory",
}


def routes_in(table):
    lines = (line.split() for line in table.strip().splitlines())
    return [(method, path) for method, *paths in lines for path in paths]


def test_every_route_is_listed():
    served = {(route.method, route.path) for route in Gateway(GatewaySettings(**SETTINGS))._routes}

    assert sorted(served) == sorted(routes_in(PUBLIC + CLIENT.lstrip() + OWNED.lstrip() + ADMIN.lstrip()))


async def test_each_route_answers_only_the_keys_that_it_should(rig):
    client = await rig.gateway(await rig.worker(), wait=False, **SETTINGS)
    owner = {"x-api-key": "key-owner"}
    await client.until_statuses("ready", headers={"x-api-key": "key-admin"})

    async def statuses(method, path, *keys):
        response = await create(client, owner, background=True, stream=True)
        items = [{"role": "user", "content": "hi"}]
        conversation = (await client.post("/v1/conversations", {"items": items}, headers=owner)).data["id"]
        item = (await client.get(f"/v1/conversations/{conversation}/items", headers=owner)).data["first_id"]
        path = path.replace("{item}", item).replace(
            "{id}", response["id"] if "resp" in path else conversation
        )
        body = {"items": items} if path.endswith("items") else {"metadata": {}}
        found = []
        for key in keys:
            headers = {"authorization": f"Bearer {key}"} if key else {}
            url = client.url + re.sub(r"\{.*\}", "nothing", path)
            async with client.session.request(method, url, json=body, headers=headers) as reply:
                found.append(reply.status)
        return found

    def let_in(status):
        return status not in (401, 403, 405, 500)

    for route in routes_in(PUBLIC):
        assert all(map(let_in, await statuses(*route, None, "wrong"))), route
    for route in routes_in(CLIENT):
        *refused, one, other = await statuses(*route, None, "wrong", "key-admin", "key-owner", "key-shared")
        assert (refused, let_in(one), let_in(other)) == ([401] * 3, True, True), route
    for route in routes_in(OWNED):
        keys = None, "wrong", "key-admin", "key-other", "key-shared", "key-owner"
        assert await statuses(*route, *keys) == [401, 401, 401, 404, 404, 200], route
    for route in routes_in(ADMIN):
        keys = None, "wrong", "key-other", "key-shared", "key-user", "key-viewer", "key-admin"
        *refused, viewer, admin = await statuses(*route, *keys)
        assert (refused, let_in(viewer), let_in(admin)) == (
            [401, 401, 403, 403, 403],
            route[0] == "GET",
            True,
        ), route
