import shutil
import sys
import tomllib
from pathlib import Path

import openai
import pytest

from herder import Gateway, GatewaySettings, SetupError
from herder.core.call import Call
from herder.formats.parsing import catalog
from herder.media.families import registry
from herder.plugins.hooks import Hooks
from herder.plugins.loading import load_plugins
from tests.server.responses.agent import RESPONSES, create
from tests.server.rig import HELLO, eventually
from tests.server.tool_model import TEMPLATE

EXAMPLE = Path(__file__).parents[2] / "examples" / "house-rules"
TOUCHY = """
from herder import Plugin

class Touchy(Plugin):
    def check(self, caller, place):
        if caller.headers.get("x-fail") == place:
            raise RuntimeError("a private detail")

    def score(self, caller, workers):
        self.check(caller, "score")
        return [] if caller.headers.get("x-fail") == "count" else [worker.load for worker in workers]

    async def on_request(self, caller, body):
        self.check(caller, "request")

    async def on_response(self, caller, answer):
        self.check(caller, "response")

    async def on_store(self, caller, record):
        self.check(caller, "store")
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """The example as pip would leave it, and what plugins add to the process taken back afterwards."""
    entries = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"][
        "herder.plugins"
    ]
    entries |= {"touchy": "touchy:Touchy", "broken": "touchy:Missing"}
    (info := tmp_path / "house_rules-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: house-rules\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[herder.plugins]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items())
    )
    shutil.copy(EXAMPLE / "house_rules.py", tmp_path)
    (tmp_path / "touchy.py").write_text(TOUCHY)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for table in (catalog.TOOL_FORMATS, catalog.THOUGHT_FORMATS):
        table.pop("house", None)
    registry._ADDED.clear()
    for module in ("house_rules", "touchy"):
        sys.modules.pop(module, None)


async def test_hooks_change_and_refuse_requests_and_answers(rig, protocol):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, plugins=("House-Rules",))

    reply, refused, streamed = await client.chat(), await client.chat(n=2), await client.chat(stream=True)

    assert reply.data["billed_to"] == "ip:127.0.0.1"
    assert "256" in str(worker.calls[0].request)
    assert (refused.status, refused.data["error"]["message"]) == (400, "One answer for each request, please")
    assert streamed.raw.endswith("data: [DONE]\n\n")
    assert len(worker.calls) == 2


async def test_no_body_and_no_socket_gets_past_the_request_hook(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker, plugins=("house-rules",))
    body = b'\xef\xbb\xbf {"n": 2, "messages": [{"role": "user", "content": "hi"}]%b}'

    replies = [await client.post("/v1/chat/completions", body % more) for more in (b"", b', "x": 1e999')]
    async with client.session.ws_connect(client.url + RESPONSES) as socket:
        await socket.send_json({"type": "response.create", "input": "hi", "n": 2})
        event = await socket.receive_json()

    assert ([reply.status for reply in replies], worker.calls) == ([400, 400], [])
    assert event["error"]["code"] == "refused_by_plugin"


async def test_the_response_hook_takes_whatever_a_worker_may_answer():
    hooks, call = Hooks(load_plugins(["house-rules"])), Call(id="one", account="auth:acme")
    transcript = b"{laughter} Hello"

    assert b"auth:acme" in await hooks.response(call, 200, b'{"logprob": -Infinity}')
    assert await hooks.response(call, 200, transcript) == transcript


async def test_the_storage_hook_redacts_all_that_is_kept(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker, plugins=("house-rules",), history_backend="memory")
    card = "4111 1111 1111 1111"
    worker.say(f"Yours is {card}.")
    conversation = (await client.post("/v1/conversations", {"metadata": {"card": card}})).data["id"]

    made = await create(
        client, input=f"Mine is\n{card}.", background=True, stream=True, conversation=conversation
    )

    async def ended():
        return await client.metric("herder_background_responses") == 0

    await eventually(ended)
    response, conversation = f"{RESPONSES}/{made['id']}", f"/v1/conversations/{conversation}"
    for path in (
        response,
        f"{response}?stream=true",
        f"{response}/input_items",
        conversation,
        f"{conversation}/items",
    ):
        kept = (await client.get(path)).raw
        assert (card in kept, "[card]" in kept) == (False, True), path


async def test_its_policy_places_requests(rig):
    client = await rig.gateway(plugins=("house-rules",), policy="plugin")
    workers = {zone: await rig.worker() for zone in ("east", "west")}
    for zone, worker in workers.items():
        await client.post("/workers", {"url": worker.url, "labels": {"zone": zone}})
    await client.until_statuses("ready", "ready")

    async def served_in(zone):
        return (await client.chat(headers={"X-Zone": zone})).status == 200 and workers[zone].calls

    for zone in workers:
        await eventually(lambda zone=zone: served_in(zone))
    before = len(workers["east"].calls)
    for _ in range(4):
        await client.chat(headers={"x-zone": "west"})

    assert len(workers["east"].calls) == before


async def test_its_parsers_read_a_model_s_output(rig):
    worker = await rig.worker(chat_template=TEMPLATE)
    client = await rig.gateway(
        worker, plugins=("house-rules",), tool_call_parser="house", reasoning_parser="house"
    )
    worker.say('<muse>Tides.</muse><use tide>{"port": "Brest"}</use>')

    reply = await client.chat(tools=[{"type": "function", "function": {"name": "tide"}}])

    message = reply.data["choices"][0]["message"]
    assert message["reasoning_content"] == "Tides."
    assert message["tool_calls"][0]["function"] == {"name": "tide", "arguments": '{"port": "Brest"}'}


async def test_its_media_family_is_known(rig):
    files = {"config.json": b'{"model_type": "house_vl"}', "preprocessor_config.json": b"{}"}
    assert registry.load_family(files) is None

    await rig.gateway(plugins=("house-rules",))

    assert registry.load_family(files).anchors["image"].placeholder == "<|image_pad|>"


@pytest.mark.parametrize("place", ["score", "count", "request", "response", "store"])
async def test_an_exception_fails_only_its_own_request(rig, place, caplog):
    workers = [await rig.worker(), await rig.worker()]
    client = await rig.gateway(*workers, plugins=("touchy",), policy="plugin", history_backend="memory")

    with pytest.raises(openai.InternalServerError, match="The plugin touchy failed") as failure:
        await client.openai.responses.create(model="sim", input="hi", extra_headers={"x-fail": place})

    assert "private" not in str(failure.value)
    assert [record.request_id for record in caplog.records if "touchy" in record.message] == [
        failure.value.request_id
    ]
    assert (await client.openai.chat.completions.create(model="sim", messages=HELLO)).choices
    assert [(each["load"], each["circuit_breaker"]) for each in await client.workers()] == [(0, "closed")] * 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"plugins": ("house",)}, "installed: broken, house-rules, touchy"),
        ({"plugins": ("broken",)}, "broken cannot be loaded: AttributeError"),
        ({"policy": "plugin"}, "exactly one"),
    ],
)
def test_a_plugin_that_cannot_work_stops_the_start(settings, cause):
    with pytest.raises(SetupError, match=cause):
        Gateway(GatewaySettings(**settings))
