import pytest
from aiohttp import web


@pytest.mark.parametrize(
    ("given", "served", "backend"),
    [
        ("/v2/abc/openai/v1", "/v2/abc/openai/v1", "openai"),
        ("/v2/abc/openai/v1/", "/v2/abc/openai/v1", "vllm"),
        ("/v1/account/openai", "/v1/account/openai", "openai"),
        ("/openai/v1", "/openai/v1", "openai"),
        ("/openai", "/openai/v1", "openai"),
        ("/inference", "/inference", "openai"),
        ("", "", "openai"),
    ],
)
async def test_the_base_url_of_an_sdk_works_as_it_is(rig, given, served, backend):
    async def answer(request):
        return web.json_response({"data": [{"id": "sim"}], "path": request.path})

    url = await rig.serve(web.get(f"{served}/models", answer), web.post(f"{served}/chat/completions", answer))
    client = await rig.gateway(url + given, backend=backend)

    assert (await client.chat()).data.get("path") == f"{served}/chat/completions"
