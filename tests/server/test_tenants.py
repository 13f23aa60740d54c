"""Limits, usage, priorities and turns."""

import asyncio

import pytest

from herder import SetupError
from tests.server.rig import eventually

KEYS = ("acme:key-acme", "bolt:key-bolt")
LIMITS = """
default_policy:
  requests_per_minute: 2
tenants:
  - tenant_key: auth:acme
    tokens_per_minute: 60
    model_rules:
      - {rule_id: all, matcher: {type: prefix, value: s}, requests_per_minute: 1}
      - {rule_id: own, matcher: {type: exact, value: sim}, requests_per_minute: 4}
"""
CLASSES = """
classes:
  system: {reserved_floor: 0}
  interactive: {reserved_floor: %d, reserved_per_slot: 0, can_preempt: true}
  default: {reserved_per_slot: 0}
  bulk: {starvation_threshold_secs: %d}
tenant_policies:
  "auth:acme": {max_class: interactive}
"""


def as_tenant(name, priority=None):
    return {"x-api-key": f"key-{name}"} | ({"x-smg-priority": priority} if priority else {})


@pytest.fixture
def limited(rig, tmp_path):
    async def limited(text=LIMITS, **settings):
        (tmp_path / "limits.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        worker = await rig.worker()
        path = str(tmp_path / "limits.yaml")
        settings = {"tenant_api_key": KEYS, "tenant_rate_limit_config": path} | settings
        return worker, await rig.gateway(worker, tenant_rate_limit_enabled=True, **settings)

    return limited


class Crowd:
    """Requests that a worker holds, and lets go one by one."""

    def __init__(self, worker, client):
        self.worker, self.client, self.sent = worker, client, {}

    async def send(self, name, tenant, priority=None):
        """Returns once it is at the worker, waiting, or refused."""
        before = await self.counted()
        self.worker.hold(times=1)
        messages = [{"role": "user", "content": f"[{name}]"}]
        self.sent[name] = asyncio.create_task(
            self.client.chat(as_tenant(tenant, priority), messages=messages)
        )

        async def taken():
            return await self.counted() > before

        await eventually(taken)

    async def counted(self):
        waiting = await self.client.metric("herder_admission_queued")
        return (
            len(self.worker.calls)
            + waiting
            + await self.client.metric("smg_http_rate_limit_total", result="rejected")
        )

    def served(self):
        return [call.prompt.partition("[")[2].partition("]")[0] for call in self.worker.calls]

    async def finish(self):
        self.worker.release()
        return {name: (await task).status for name, task in self.sent.items()}


@pytest.fixture
def crowd(rig, tmp_path):
    async def crowd(classes=None, **settings):
        if classes:
            (tmp_path / "classes.yaml").write_text(classes)
            settings |= {
                "priority_scheduler_enabled": True,
                "priority_scheduler_config": str(tmp_path / "classes.yaml"),
            }
        worker = await rig.worker()
        return Crowd(worker, await rig.gateway(worker, tenant_api_key=KEYS, **settings))

    return crowd


@pytest.mark.parametrize(
    "text",
    [LIMITS, b"\xef\xbb\xbf" + LIMITS.replace("tenants", "Tenants").replace("\n", "\r\n\r\n").encode()],
)
async def test_each_tenant_has_its_own_requests_a_minute(limited, text):
    worker, client = await limited(text)

    bolt = [await client.chat(as_tenant("bolt"), max_tokens=1) for _ in range(3)]
    acme = await client.post(
        "/v1/messages",
        {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1},
        headers=as_tenant("acme"),
    )

    assert [reply.status for reply in (*bolt, acme)] == [200, 200, 429, 200]
    assert bolt[2].data["error"]["message"] == "The limit of 2 requests a minute is reached"
    assert 0 < int(bolt[2].headers["retry-after"]) <= 30
    assert len(worker.calls) == 3


async def test_the_most_specific_model_rule_holds_even_if_no_model_is_named(limited):
    _, client = await limited(LIMITS.replace("tokens_per_minute: 60", "tokens_per_minute: 0"))

    replies = [await client.chat(as_tenant("acme"), model=None, max_tokens=1) for _ in range(5)]

    assert [reply.status for reply in replies] == [200] * 4 + [429]


@pytest.mark.parametrize("stream", [False, True])
async def test_tokens_are_charged_as_they_were_used(limited, stream):
    worker, client = await limited()
    worker.say("word " * 100)

    first, second = [await client.chat(as_tenant("acme"), stream=stream) for _ in range(2)]

    used = (await client.get("/usage")).data["tenants"]["auth:acme"]
    assert (used["requests"], used["output_tokens"]) == (1, len(worker.calls[0].sent))
    assert (first.status, second.status, "60 tokens" in second.raw) == (200, 429, True)
    assert int(second.headers["retry-after"]) > used["output_tokens"] - 60 - 30


@pytest.mark.parametrize("stream", [False, True])
async def test_a_relayed_answer_is_charged_though_its_client_asked_for_no_usage(rig, stream):
    worker = await rig.worker("http")
    client = await rig.gateway(worker)

    await client.chat(stream=stream, max_tokens=7, messages=[{"role": "user", "content": "word " * 400}])

    used = (await client.get("/usage")).data["tenants"]["anonymous"]
    if stream:
        assert (500 <= used["input_tokens"] < 600, used["output_tokens"] in (7, 8)) == (True, True)
    else:
        assert (used["input_tokens"], used["output_tokens"]) == (len(worker.calls[0].prompts[0]), 7)


async def test_a_request_with_no_place_is_free_and_one_that_is_left_is_not(limited):
    worker, client = await limited(max_concurrent_requests=1, queue_size=0)
    worker.hold(times=1)
    long = [{"role": "user", "content": "word " * 400}]
    left = asyncio.create_task(client.chat(as_tenant("acme"), messages=long))
    await worker.called()

    refused = [await client.chat(as_tenant("bolt")) for _ in range(3)]
    left.cancel()
    await client.until_loads(0)

    assert {reply.data["error"]["code"] for reply in refused} == {"queue_full"}
    assert [(await client.chat(as_tenant(name))).status for name in ("bolt", "acme")] == [200, 429]


async def test_limits_are_reloaded_and_a_broken_file_changes_nothing(limited, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("herder.core.reloader.POLL_SECS", 0.02)
    _, client = await limited("default_policy: {requests_per_minute: 1}")

    async def passes():
        return (await client.chat(as_tenant("bolt"), max_tokens=1)).status == 200

    (tmp_path / "limits.yaml").write_text("default_policy: {requests_a_minute: 100}")
    await eventually(lambda: "did you mean" in caplog.text)
    assert [await passes(), await passes()] == [True, False]
    (tmp_path / "limits.yaml").write_text("default_policy: {requests_per_minute: 0}")
    await eventually(passes, seconds=20)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("default_policy:\n  requests_per_minute:\n", "line 2: requests_per_minute is empty"),
        ("", "neither default_policy nor tenants"),
        ("tenants: [{tenant_key: acme}]", "line 1: tenant_key must be auth:TENANT"),
        ("default_policy: {tokens_per_minute: -1}", "at least 0"),
    ],
)
async def test_a_mistake_in_the_file_is_named(limited, text, cause):
    with pytest.raises(SetupError, match=cause):
        await limited(text)


async def test_a_trusted_header_names_the_tenant_but_cannot_replace_a_tenant_s_key(limited):
    _, client = await limited(trust_tenant_header=True, api_key="key-proxy", history_backend="memory")
    north, south = ({"x-api-key": "key-proxy", "x-smg-tenant-id": name} for name in ("north", "south"))

    path = "/v1/conversations/" + (await client.post("/v1/conversations", {}, headers=north)).data["id"]

    others = north, south, as_tenant("bolt") | {"x-smg-tenant-id": "north"}
    assert [(await client.get(path, headers=each)).status for each in others] == [200, 404, 404]
    assert [(await client.chat(each)).status for each in (north, north, north, south)] == [200, 200, 429, 200]


async def test_a_light_tenant_is_next_and_is_let_into_a_queue_that_another_has_filled(crowd):
    crowd = await crowd(max_concurrent_requests=2, queue_size=3)
    for number in range(6):
        await crowd.send(f"a{number}", "acme")
    await crowd.send("b", "bolt")

    crowd.worker.calls[0].hold.release()
    await crowd.worker.called(3)

    assert crowd.served() == ["a0", "a1", "b"]
    statuses = await crowd.finish()
    assert [name for name, status in statuses.items() if status != 200] == ["a4", "a5"]
    assert await crowd.client.metric("smg_admission_inflight") == 0


@pytest.mark.parametrize(
    ("starvation", "order"), [(999, ["high", "clamped", "low"]), (0, ["low", "high", "clamped"])]
)
async def test_higher_classes_go_first_unless_a_lower_one_starves(crowd, starvation, order):
    crowd = await crowd(CLASSES % (0, starvation), max_concurrent_requests=1)
    await crowd.send("first", "bolt")
    await crowd.send("low", "acme", "bulk")
    await crowd.send("clamped", "bolt", "system")
    await crowd.send("high", "acme", " Interactive")

    assert set((await crowd.finish()).values()) == {200}
    assert crowd.served()[1:] == order
    assert await crowd.client.metric("smg_scheduler_clamp_total", requested_class="system") == 1


@pytest.mark.parametrize(
    ("company_secs", "served"), [(999, ["b0", "a0", "a1", "b1"]), (0, ["b0", "a0", "a1", "a2"])]
)
async def test_no_tenant_takes_the_last_place_while_another_is_about(
    crowd, monkeypatch, company_secs, served
):
    monkeypatch.setattr("herder.pipeline.admission.COMPANY_SECS", company_secs)
    crowd = await crowd(max_concurrent_requests=3)
    await crowd.send("b0", "bolt")
    await crowd.finish()
    for name in ("a0", "a1", "a2", "a3"):
        await crowd.send(name, "acme")
    await crowd.send("b1", "bolt")
    await crowd.worker.called(4)

    assert crowd.served() == served
    assert set((await crowd.finish()).values()) == {200}


async def test_reserved_places_wait_for_their_class(crowd):
    crowd = await crowd(CLASSES % (1, 999), max_concurrent_requests=3)
    for number in range(3):
        await crowd.send(f"usual{number}", "bolt")
    await crowd.send("high", "acme", "interactive")

    assert crowd.served() == ["usual0", "usual1", "high"]
    assert set((await crowd.finish()).values()) == {200}


async def test_waiters_that_leave_take_no_place_with_them(crowd):
    crowd = await crowd(max_concurrent_requests=1, queue_size=2)
    await crowd.send("first", "acme")
    for number in range(4):
        await crowd.send(f"gone{number}", "bolt")
        crowd.sent.pop(f"gone{number}").cancel()
        await crowd.client.until_metric("herder_admission_queued", 0)
    await crowd.send("last", "bolt")

    assert await crowd.finish() == {"first": 200, "last": 200}
    assert crowd.served() == ["first", "last"]
