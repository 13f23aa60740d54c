import asyncio
import uuid

import pytest

from herder.sim.worker import SimWorker
from tests.ports import free_port
from tests.server.rig import eventually


async def test_a_worker_is_added_described_changed_and_removed(rig, protocol):
    worker = await rig.worker(protocol)
    client = await rig.gateway()
    assert [(await client.get(path)).status for path in ("/readiness", "/v1/models", "/health")] == [
        503,
        503,
        200,
    ]

    added = await client.post("/workers", {"url": f" {worker.url.upper()}/ ", "labels": {"zone": "a"}})
    location = added.headers["location"]
    assert (added.status, added.data["location"], added.data["url"]) == (202, location, worker.url)
    await client.until_statuses("ready")
    assert (await client.chat()).status == 200
    shown = (await client.get(location)).data
    assert (shown["model_id"], shown["connection_mode"], shown["runtime_type"]) == ("sim", protocol, "vllm")
    assert (shown["labels"]["zone"], shown["capabilities"]["takes_tokens"]) == ("a", protocol == "grpc")
    assert (await client.get("/readiness")).data == {
        "status": "ready",
        "healthy_workers": 1,
        "total_workers": 1,
    }

    assert (
        await client.send(
            "PATCH", location, {"priority": 7, "labels": {"rack": "1"}, "health": {"timeout_secs": 9}}
        )
    ).status == 202
    shown = (await client.get(location)).data
    assert (shown["priority"], shown["labels"]["zone"], shown["health"]) == (7, "a", {"timeout_secs": 9})
    assert (await client.send("PUT", location, {"url": worker.url, "cost": 2})).status == 202
    shown = (await client.get(location)).data
    assert (shown["priority"], shown["cost"], "zone" in shown["labels"]) == (50, 2, False)

    assert (await client.send("DELETE", location)).status == 202
    await client.until_statuses()
    assert (await client.get(location)).data["code"] == "WORKER_NOT_FOUND"
    assert await client.metric("smg_worker_requests_total") == 0


async def test_a_model_shows_its_context_length_once_the_worker_has_stated_it(rig, protocol):
    worker = await rig.worker(protocol, context_length=777)
    client = await rig.gateway(worker)
    gone = await rig.worker(protocol)
    await gone.stop()
    await client.post("/workers", {"url": gone.url, "model_id": "sim"})

    (known,), (unknown,) = (each["models"] for each in await client.workers())

    assert (known["id"], known["context_length"]) == ("sim", 777)
    assert "context_length" not in unknown


async def test_a_url_without_a_scheme_is_probed(rig, protocol):
    worker = await rig.worker(protocol)

    client = await rig.gateway(f"127.0.0.1:{worker.port}")

    assert (await client.workers())[0]["connection_mode"] == protocol
    assert (await client.chat()).status == 200


async def test_errors_are_flat_and_name_the_cause(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker)
    own = f"/workers/{(await client.workers())[0]['id']}"
    cases = [
        ("POST", "/workers", {"url": worker.url + "/"}, 409, "WORKER_ALREADY_EXISTS", worker.url),
        ("POST", "/workers", {"url": "htp://host"}, 400, "BAD_REQUEST", "htp://host"),
        ("POST", "/workers", {}, 400, "BAD_REQUEST", "url"),
        ("POST", "/workers", b"{", 400, "BAD_REQUEST", "JSON"),
        ("PATCH", own, {"priority": "high"}, 400, "BAD_REQUEST", "priority"),
        ("PATCH", own, {"model_id": "new"}, 400, "BAD_REQUEST", "model_id"),
        ("GET", "/workers/seven", None, 400, "BAD_REQUEST", "seven"),
        ("DELETE", f"/workers/{uuid.UUID(int=1)}", None, 404, "WORKER_NOT_FOUND", "not found"),
    ]

    for method, path, body, status, code, cause in cases:
        reply = await client.send(method, path, body)
        assert (reply.status, reply.data["code"], cause in reply.data["error"]) == (status, code, True), (
            reply.raw
        )


async def test_the_gateway_starts_before_its_worker(rig, protocol):
    worker = await rig.worker(protocol, port=free_port())
    await worker.stop()
    client = await rig.gateway(worker, wait=False, worker_startup_timeout_secs=0)
    await client.until_statuses("failed")
    assert (await client.chat()).status == 503

    await worker.start()

    await client.until_statuses("ready")
    assert (await client.chat()).status == 200


async def test_a_worker_that_comes_back_with_another_model_is_described_anew(rig, protocol):
    old = await rig.worker(protocol, model="old")
    client = await rig.gateway(old, health_check_interval_secs=0.05)

    await old.stop()
    await rig.stack.enter_async_context(SimWorker(protocol, model="new", port=old.port))

    async def serves_new():
        return (await client.chat(model="new")).status == 200

    await eventually(serves_new)
    assert (await client.chat(model="old")).status == 404


@pytest.mark.parametrize("remove", [False, True])
async def test_a_draining_worker_finishes_its_requests_and_gets_no_more(rig, remove):
    first, second = await rig.worker(), await rig.worker()
    client = await rig.gateway(first, second, policy="passthrough")
    location = f"/workers/{(await client.workers())[0]['id']}"
    hold = first.hold(after=1)
    pending = asyncio.create_task(client.chat())
    await first.called()

    await (client.send("DELETE", location) if remove else client.post(f"{location}/drain"))

    assert (await client.chat()).status == 200
    await client.until_statuses("draining", "ready")
    hold.release()
    assert ((await pending).status, len(first.calls), len(second.calls)) == (200, 1, 1)
    if remove:
        await client.until_statuses("ready")
    else:
        await client.send("DELETE", f"{location}/drain")
        await client.until_statuses("ready", "ready")


async def test_a_given_model_id_and_its_aliases_stand_for_the_workers_own_name(rig):
    worker = await rig.worker("http", model="/models/x")
    client = await rig.gateway()

    await client.post("/workers", {"url": worker.url, "models": [{"id": "big", "aliases": ["default"]}]})
    await client.until_statuses("ready")

    assert [(await client.chat(model=name)).status for name in ("big", "default")] == [200, 200]
    assert [call.request["model"] for call in worker.calls] == ["/models/x"] * 2
    assert [len(await client.workers(params={"model": name})) for name in ("big", "other")] == [1, 0]


@pytest.mark.parametrize("names", [("sim", "sql", "never loaded"), ("sql",)])
async def test_the_base_model_never_answers_for_an_adapter_that_is_gone(rig, names):
    adapters = ["sql"]
    worker = await rig.worker("http", loras=adapters)
    client = await rig.gateway(health_check_interval_secs=0.02)
    await client.post("/workers", {"url": worker.url, "models": [{"id": name} for name in names]})
    await client.until_statuses("ready")
    assert [(await client.chat(model=name)).status for name in ("sql", "never loaded")] == [200, 404]

    adapters.clear()

    async def is_gone():
        return not await client.workers(params={"model": "sql"})

    await eventually(is_gone)
    assert (await client.chat(model="sql")).status in (404, 503)
    assert [call.request["model"] for call in worker.calls] == ["sql"]


async def test_an_unhealthy_worker_is_taken_out_or_removed(rig, protocol):
    worker = await rig.worker(protocol)
    keeping = await rig.gateway(worker, health_check_interval_secs=0.02)
    removing = await rig.gateway(worker, health_check_interval_secs=0.02, remove_unhealthy_workers=True)

    worker.healthy = False

    await keeping.until_statuses("not_ready")
    await removing.until_statuses()
    assert (await keeping.get("/readiness")).data["reason"] == "insufficient healthy workers"


@pytest.mark.parametrize(("protocol", "runtime"), [("grpc", "vllm"), ("http", "vllm"), ("http", "sglang")])
async def test_loads_are_polled(rig, protocol, runtime):
    worker = await rig.worker(protocol, runtime=runtime)
    client = await rig.gateway(worker, load_monitor_interval=0.02)

    async def report():
        loads = (await client.get("/get_loads")).data
        return loads["loads"] and loads

    loads = await eventually(report)
    assert (loads["loads"][0]["worker"], loads["aggregate"]["total_reqs"]) == (worker.url, 0)
    assert loads["workers"][0]["load"] == 0


async def test_flushing_reports_each_worker(rig):
    grpc, http, down = await rig.worker("grpc"), await rig.worker("http"), await rig.worker("http")
    client = await rig.gateway(grpc, http, down, policy="passthrough")
    prompt = {"prompt": [300] * 200, "max_tokens": 1}
    for _ in range(3):
        await client.post("/v1/completions", prompt)

    whole = await client.post("/flush_cache")
    await down.stop()
    partial = await client.post("/flush_cache")

    assert (whole.status, whole.data["workers_flushed"], whole.data["total_http_workers"]) == (200, 3, 2)
    assert (partial.status, partial.data["status"]) == (206, "partial_success")
    assert [failure["worker"] for failure in partial.data["failed"]] == [down.url]
    usage = (await client.post("/v1/completions", prompt)).data["usage"]
    assert not (usage.get("prompt_tokens_details") or {}).get("cached_tokens")


async def test_the_generation_probe_and_the_info_routes(rig, protocol):
    worker = await rig.worker(protocol, runtime="sglang")
    client = await rig.gateway(worker, retry_initial_backoff_ms=0)

    assert ((await client.get("/health_generate")).status, len(worker.calls)) == (200, 1)
    assert (await client.get("/get_model_info")).data["model_path"]
    assert (await client.get("/get_server_info")).data
    worker.fail(500, times=None)
    assert (await client.get("/health_generate")).status == 503
