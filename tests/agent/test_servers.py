"""Transports, credentials, the pool and the operator's file."""

import asyncio
import json
import logging
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from herder.core.errors import SetupError
from tests.agent.rig import (
    FIND,
    REFUND,
    WAIT,
    configured_scene,
    error_of,
    items,
    kinds,
    open_scene,
    open_shop,
    write_config,
)
from tests.agent.shop import TOOLS
from tests.cli.commands import FREE_PORTS, Running, alive, until
from tests.server.rig import eventually, open_rig
from tests.server.tool_model import call_text

pytestmark = pytest.mark.slow

BY_LABEL = [{"type": "mcp", "server_label": "shop", "require_approval": "never"}]
PROGRAM = {
    "name": "shop",
    "protocol": "stdio",
    "command": sys.executable,
    "args": [str(Path(__file__).with_name("shop.py"))],
    "envs": {"SHOP": "0123"},
    "required": True,
}
transports = pytest.mark.parametrize("transport", ["streamable", "legacy", "sse"])


async def call(scene, text=FIND, **fields):
    scene.say(text, "Done.")
    return items(await scene.create(**fields))[0]


@transports
async def test_a_server_that_restarts_is_found_again(rig, transport):
    scene = await open_scene(rig, await open_shop(rig, transport))
    assert (await call(scene))["output"] == "order 7 of Ada"
    await scene.shop.stop()
    await scene.shop.start()
    assert (await call(scene))["output"] == "order 7 of Ada"

    interrupted = asyncio.create_task(call(scene, WAIT))
    await eventually(lambda: scene.shop.waiting)
    await scene.shop.stop()
    await scene.shop.start()
    assert "server failed" in error_of(await interrupted)
    assert (await call(scene))["output"] == "order 7 of Ada"
    assert [each[0] for each in scene.shop.calls] == ["find_order", "find_order", "wait", "find_order"]


@transports
async def test_a_client_that_leaves_cancels_its_tool(rig, transport, stream):
    scene = await open_scene(rig, await open_shop(rig, transport))
    scene.say(WAIT)
    body = {"model": "sim", "input": "hello", "tools": [scene.tool()], "stream": stream}
    _, connection = await scene.client.open_raw("/v1/responses", body)
    await eventually(lambda: scene.shop.waiting)
    connection.close()
    await eventually(lambda: scene.shop.cancelled)
    await scene.client.until_metric("smg_mcp_tool_calls_total", 1, result="cancelled")
    assert len(scene.worker.calls) == 1


async def test_a_program_is_restarted_and_ends_with_the_gateway(tmp_path, monkeypatch):
    monkeypatch.setenv("HERDER_SECRET", "key")
    async with open_rig() as rig:
        scene = await open_scene(
            rig, mcp_config_path=write_config(tmp_path, PROGRAM), mcp_connect_timeout_secs=120
        )

        async def program():
            pid, *variables = (await call(scene, call_text("process"), tools=BY_LABEL))["output"].split()
            assert variables == ["0123", "None"]
            return psutil.Process(int(pid))

        first = await program()
        assert await program() == first
        first.kill()
        await eventually(lambda: not first.is_running())
        second = await program()
    assert second != first
    assert not alive(second)


def test_a_program_ends_when_the_gateway_is_killed(tmp_path):
    flags = ("--mcp-config-path", write_config(tmp_path, PROGRAM), "--history-backend", "none")
    gateway = Running(tmp_path / "output.txt", "launch", *FREE_PORTS, *flags)
    try:
        gateway.expect(r"http://127\.0\.0\.1:\d+")
        (program,) = gateway.process.children()
        gateway.process.kill()
        until(lambda: not alive(program))
    finally:
        gateway.close()


async def test_secrets_reach_the_server_and_nothing_else(scene, caplog):
    caplog.set_level(logging.WARNING, "uvicorn")
    caplog.set_level(logging.WARNING, "mcp.server")
    caplog.set_level(logging.DEBUG)
    tool = scene.tool(
        server_url=scene.shop.url + "?key=secret1", authorization=" secret2\n", headers={"X-Key": "secret3"}
    )
    scene.say(FIND, "Done.")
    response = await scene.create(tools=[tool], stream=True)
    assert {(each["authorization"], each["x-key"]) for each in scene.shop.headers} == {
        ("Bearer secret2", "secret3")
    }
    stored = await scene.client.get(f"/v1/responses/{response['id']}")
    assert stored.data["tools"][0]["server_label"] == "shop"
    assert "secret" not in json.dumps(scene.events) + stored.raw + caplog.text + "".join(scene.prompts)


async def test_a_session_serves_one_tenant_and_the_pool_is_bounded(rig, tmp_path):
    settings = {"api_key": "one", "tenant_api_key": ("other:two",), "mcp_allowed_hosts": ("127.0.0.0/8",)}
    path = write_config(tmp_path, pool={"max_connections": 2})
    scene = await open_scene(rig, await open_shop(rig, "legacy"), mcp_config_path=path, **settings)

    async def session_of(key, token):
        await call(scene, headers={"x-api-key": key}, tools=[scene.tool(authorization=token)])
        return [each for each in scene.shop.headers if "content-length" in each][-1]["mcp-session-id"]

    first = await session_of("one", "a")
    assert await session_of("one", "a") == first
    others = [await session_of("two", "a"), await session_of("one", "b"), await session_of("one", "a")]
    assert len({first, *others}) == 4

    scene.say(WAIT, WAIT)
    scene.worker.say("Done.", times=None)
    busy = asyncio.gather(*(scene.create({"x-api-key": key}) for key in ("one", "two")))
    await eventually(lambda: scene.shop.waiting == 2)
    refused = await scene.post({"x-api-key": "one"}, tools=[scene.tool(authorization="c")])
    assert (refused.status, refused.data["error"]["code"]) == (503, "mcp_pool_exhausted")
    scene.shop.release.set()
    await busy


async def test_an_idle_session_is_ended(rig, tmp_path):
    settings = {"mcp_config_path": write_config(tmp_path, pool={"idle_timeout": 0.01})}
    scene = await open_scene(
        rig, await open_shop(rig, "legacy"), **settings, mcp_allowed_hosts=("127.0.0.1",)
    )
    await call(scene)
    await eventually(lambda: "DELETE" in scene.shop.methods)
    assert (await call(scene))["output"]


async def test_requests_reach_a_private_server_only_if_the_operator_says_so(rig, tmp_path):
    scene = await configured_scene(rig, tmp_path, {"token": "operator", "required": True})
    unlisted = await open_shop(rig)
    for host in ("127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"):
        reply = await scene.post(tools=[scene.tool(server_url=f"http://{host}:{unlisted.port}/mcp")])
        assert (reply.status, reply.data["error"]["code"]) == (400, "mcp_server_not_allowed"), host
    assert unlisted.headers == []
    for fields, token in [
        ({}, "operator"),
        ({"server_url": None}, "operator"),
        ({"authorization": "own"}, "own"),
    ]:
        assert (await call(scene, tools=[scene.tool(**fields)]))["output"]
        assert scene.shop.headers[-1]["authorization"] == f"Bearer {token}"


async def test_unusable_servers_are_refused_by_name(scene):
    cases = [
        ({"server_url": None}, 400, "no server of that name"),
        ({"server_url": "stdio://shop"}, 400, "http:// or https://"),
        ({"server_url": "http://127.0.0.1:port/mcp"}, 400, "http:// or https://"),
        ({"command": "shop"}, 400, "only the gateway's operator"),
        ({"connector_id": "connector_gmail"}, 400, "connector_id"),
        ({"server_label": " "}, 400, "server_label"),
        ({"headers": {"x": "secret\r\ny: z"}}, 400, "one line"),
        ({"headers": {"Host": "secret"}}, 400, "cannot be set"),
        ({"allowed_tools": [1]}, 400, "allowed_tools"),
        ({"require_approval": "sometimes"}, 400, "require_approval"),
        ({"authorization": "expired"}, 424, "HTTP 401"),
        ({"server_url": scene.shop.url + "/secret"}, 424, "HTTP 404"),
    ]
    for fields, status, words in cases:
        reply = await scene.post(tools=[scene.tool(**fields)], stream=True)
        assert (reply.status, words in reply.raw, "secret" in reply.raw) == (status, True, False), reply.raw
    assert "twice" in (await scene.post(tools=[scene.tool()] * 2)).raw
    assert (
        "offers no tool"
        in (await scene.post(tool_choice={"type": "mcp", "server_label": "shop", "name": "x"})).raw
    )
    await scene.shop.stop()
    assert "cannot be reached" in (await scene.post(tools=[scene.tool(authorization="new")])).raw
    assert scene.worker.calls == []


async def test_a_server_that_never_answers_is_given_up(rig):
    connections = []
    silent = await asyncio.start_server(lambda *pair: connections.append(pair), "127.0.0.1", 0)
    rig.stack.callback(silent.close)
    scene = await open_scene(rig, mcp_connect_timeout_secs=0.3)
    url = f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}/mcp"
    reply = await scene.post(tools=[scene.tool(server_url=url)])
    assert (reply.status, "within 0.3 s" in reply.raw) == (424, True), reply.raw
    for reader, writer in connections:
        await asyncio.wait_for(reader.read(), 30)
        writer.close()


async def test_a_huge_result_is_a_failure(scene):
    assert error_of(await call(scene, call_text("long", size=17 * 2**20)))
    assert (await call(scene))["output"]


async def test_only_a_required_server_must_be_there_at_the_start(rig, tmp_path):
    missing = PROGRAM | {"command": str(tmp_path / "absent"), "args": []}
    with pytest.raises(SetupError, match=r"'shop' cannot be used: it cannot be started \(No such file"):
        await rig.gateway(mcp_config_path=write_config(tmp_path, missing))
    scene = await open_scene(rig, mcp_config_path=write_config(tmp_path, missing | {"required": False}))
    assert (await scene.post(tools=BY_LABEL)).status == 424


@pytest.mark.parametrize(
    ("policy", "offered"),
    [
        ({"default": "deny", "tools": {"shop:find_order": "allow"}}, TOOLS[:1]),
        ({"servers": {"shop": {"trust_level": "untrusted"}}}, TOOLS[:2]),
        ({"servers": {"shop": {"trust_level": "sandboxed"}}}, TOOLS[:1]),
        (
            {
                "default": "deny",
                "servers": {"shop": {"trust_level": "trusted"}},
                "tools": {"shop:refund": "deny"},
            },
            TOOLS[:2] + TOOLS[3:],
        ),
    ],
)
async def test_a_denied_tool_is_neither_offered_nor_run(rig, tmp_path, policy, offered):
    scene = await configured_scene(rig, tmp_path, sections={"policy": policy})
    scene.say(REFUND, "Sorry.")
    response = await scene.create(tools=[scene.tool(server_label="another name")])
    assert [tool["name"] for tool in response["output"][0]["tools"]] == offered
    assert "is denied" in error_of(items(response)[0])
    assert ("refund" in scene.prompts[0], scene.shop.calls) == (False, [])


async def test_an_internal_server_is_not_shown(rig, tmp_path):
    scene = await configured_scene(rig, tmp_path, {"internal": True})
    scene.say(FIND, "Done.")
    assert kinds(await scene.create(tools=BY_LABEL, stream=True)) == ["message"]
    assert "order 7 of Ada" in scene.prompts[1]


async def test_the_files_proxy_is_used(rig, tmp_path):
    heads = []

    async def proxy(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 502 Bad Gateway\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
        writer.close()

    server = await asyncio.start_server(proxy, "127.0.0.1", 0)
    rig.stack.callback(server.close)
    login = {
        "http": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}",
        "username": "u",
        "password": "p",
    }
    scene = await configured_scene(rig, tmp_path, sections={"proxy": login})
    assert (await scene.post(tools=BY_LABEL)).status == 424
    assert heads[0].startswith(f"POST {scene.shop.url} ".encode())
    assert (b"Basic dTpw" in heads[0], scene.shop.headers) == (True, [])


def test_the_sdk_is_not_loaded_with_the_gateway():
    program = "import sys, herder.server.gateway; print({'mcp', 'httpx2', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
