import asyncio

import pytest

from herder.fleet.discovery import watch
from herder.sim.fabric import Fabric
from tests.discovery.cluster import Namespace
from tests.discovery.fleets import additions, until_answering, until_fleet
from tests.server.rig import HELLO, events_of, eventually, streamed_text

pytestmark = pytest.mark.slow

ROLE_SELECTORS = {f"{role}_selector": (f"role={role}",) for role in ("encode", "prefill", "decode")}


async def test_pods_from_before_and_after_the_start_serve(rig, namespace, watching, protocol):
    early, late = await rig.worker(protocol, model="early"), await rig.worker(protocol, model="late")
    namespace.pod("early", early)
    client = await watching()
    await until_fleet(client, early)

    namespace.pod("late", late)

    listed = await until_fleet(client, early, late)
    assert [each["labels"]["smg.ai/pod-name"] for each in listed] == ["early", "late"]
    assert {each["connection_mode"] for each in listed} == {protocol}
    late.say("Found you.")
    reply = await until_answering(client, model="late")
    assert reply.data["choices"][0]["message"]["content"] == "Found you."
    assert await client.metric("smg_discovery_workers_discovered", source="kubernetes") == 2
    assert await additions(client) == 2


async def test_a_pod_needs_every_label_and_the_namespace(rig, api, namespace, watching):
    chosen, partial, elsewhere = [await rig.worker("http") for _ in range(3)]
    labels = {"app": "sim", "example.com/test": namespace.name}
    selector = tuple(f"{key}={value}" for key, value in labels.items())
    namespace.pod("chosen", chosen, labels)
    namespace.pod("partial", partial, {"app": "sim"})
    Namespace(api).pod("elsewhere", elsewhere, labels)

    await until_fleet(await watching(selector=selector), chosen)
    await until_fleet(await watching(selector=selector, service_discovery_namespace=None), chosen, elsewhere)


async def test_a_pod_follows_its_labels(rig, namespace, watching):
    worker = await rig.worker("http")
    namespace.pod("engine", worker)
    client = await watching(**ROLE_SELECTORS)
    await until_fleet(client, worker)

    async def is_a_decoder():
        return [each["worker_type"] for each in await client.workers()] == ["decode"]

    namespace.edit("engine", labels={"role": "decode"})
    await eventually(is_a_decoder)
    namespace.edit("engine", labels={"role": None, "app": "quarantined"})
    await until_fleet(client)


async def test_each_role_has_its_selector_and_requests_pass_through_them(rig, namespace, watching):
    fabric, roles = Fabric(), ("encode", "prefill", "decode")
    workers = [await rig.worker(runtime="tokenspeed", role=role, fabric=fabric) for role in roles]
    for role, worker in zip(roles, workers, strict=True):
        namespace.pod(role, worker, {"role": role})
    namespace.pod("plain", await rig.worker())

    client = await watching(epd_disaggregation=True, **ROLE_SELECTORS)

    assert tuple(each["worker_type"] for each in await until_fleet(client, *workers)) == roles
    await until_answering(client)
    assert [len(worker.calls) for worker in workers] == [0, 1, 1]


async def test_the_bootstrap_annotation_reaches_the_handoff(rig, namespace, watching):
    fabric = Fabric()
    prefill = await rig.worker("http", runtime="sglang", role="prefill", fabric=fabric, bootstrap_port=9123)
    decode = await rig.worker("http", runtime="sglang", role="decode", fabric=fabric)
    namespace.pod("prefill", prefill, {"role": "prefill"}, {"sglang.ai/bootstrap-port": "9124"})
    namespace.pod("decode", decode, {"role": "decode"})
    client = await watching(pd_disaggregation=True, **ROLE_SELECTORS)
    before, _ = await until_fleet(client, prefill, decode)
    assert before["bootstrap_port"] == 9124

    async def corrected():
        return (await client.get(f"/workers/{before['id']}")).data["bootstrap_port"] == 9123

    namespace.edit("prefill", annotations={"sglang.ai/bootstrap-port": "9123"})
    await eventually(corrected)
    assert (await client.chat()).status == 200
    assert (len(prefill.calls), fabric.mismatched) == (1, 0)


async def test_a_pod_with_several_engines_gives_a_worker_for_each(rig, namespace, watching):
    first, second = await rig.worker("http"), await rig.worker("http")
    annotations = {
        "smg.ai/worker-ports": f"{first.port}, {second.port}",
        "smg.ai/kv-connector": "MooncakeConnector",
        "smg.ai/kv-engine-id": "one,two",
        "sglang.ai/bootstrap-port": "9001,9002",
    }
    namespace.pod("engines", labels={"role": "prefill"}, annotations=annotations)

    listed = await until_fleet(await watching(**ROLE_SELECTORS), first, second)

    assert [(each["kv_connector"], each["kv_engine_id"], each["bootstrap_port"]) for each in listed] == [
        ("MooncakeConnector", "one", 9001),
        ("MooncakeConnector", "two", 9002),
    ]


async def test_a_bad_annotation_is_named_once_and_the_default_port_serves(rig, namespace, watching, caplog):
    worker, other = await rig.worker("http"), await rig.worker("http")
    namespace.pod("typo", annotations={"smg.ai/worker-ports": "80;81"})
    client = await watching(service_discovery_port=worker.port)
    await until_fleet(client, worker)
    namespace.pod("other", other)
    await until_fleet(client, worker, other)

    assert caplog.text.count(f"Pod {namespace.name}/typo: ignoring smg.ai/worker-ports") == 1


async def test_a_label_names_the_model_and_the_engines_name_stays(rig, namespace, watching, protocol):
    worker = await rig.worker(protocol)
    namespace.pod("engine", worker, {"app": "sim", "model": "house-model"})
    client = await watching(model_id_from="label:model")

    await until_answering(client, model="house-model")
    await until_answering(client, model="sim")
    namespace.edit("engine", labels={"model": "renamed"})
    await until_answering(client, model="renamed")
    assert (await client.chat(model="house-model")).status == 404


async def test_only_ready_pods_are_workers(rig, namespace, watching):
    steady, loading = await rig.worker("http"), await rig.worker("http")
    namespace.pod("loading", loading, ready=False)
    namespace.pod("steady", steady)
    client = await watching()
    await until_fleet(client, steady)

    namespace.set_ready("loading", True)
    await until_fleet(client, steady, loading)
    namespace.set_ready("loading", False)
    await until_fleet(client, steady)


async def test_a_deleted_pod_finishes_its_requests_and_gets_no_more(rig, namespace, watching, protocol):
    leaving, staying = await rig.worker(protocol), await rig.worker(protocol)
    namespace.pod("leaving", leaving)
    client = await watching()
    await until_answering(client)
    leaving.reset()
    leaving.hold(after=2)
    stream = asyncio.create_task(client.chat(stream=True, max_tokens=8))
    await leaving.called(sent=2)
    namespace.pod("staying", staying)

    pod = namespace.delete("leaving", grace=300)

    assert pod["status"]["conditions"][0]["status"] == "True"
    await client.until_statuses("draining", "ready")
    assert [(await client.chat()).status for _ in range(4)] == [200] * 4
    assert (len(leaving.calls), len(staying.calls)) == (1, 4)
    leaving.release()
    events = events_of((await stream).raw)
    assert (streamed_text(events), events[-1]) == (leaving.expected(HELLO, 8), "[DONE]")
    await until_fleet(client, staying)
    assert await client.metric("smg_discovery_deregistrations_total") == 1


async def test_a_new_pod_at_an_old_address_is_a_new_worker(rig, namespace, watching):
    worker = await rig.worker("http")
    namespace.pod("engine", worker)
    client = await watching()
    await until_fleet(client, worker)

    namespace.delete("engine")
    uid = namespace.pod("engine", worker)["metadata"]["uid"]

    async def replaced():
        return [each["labels"]["smg.ai/pod-uid"] for each in await client.workers()] == [uid]

    await eventually(replaced)
    await until_fleet(client, worker)
    assert await additions(client) == 2


async def test_a_worker_that_was_named_by_a_flag_is_left_alone(rig, namespace, watching):
    named, found = await rig.worker("http"), await rig.worker("http")
    client = await watching(named)
    namespace.pod("named", named)
    namespace.pod("found", found)
    await until_fleet(client, named, found)

    namespace.delete("named")
    namespace.delete("found")

    await until_fleet(client, named)
    assert await additions(client) == 1


async def test_the_ranks_of_a_pod_come_and_go_together(rig, namespace, watching, caplog):
    worker = await rig.worker(ranks=2)
    namespace.pod("engine", worker)
    client = await watching(dp_aware=True)

    await client.until_statuses("ready", "ready")
    assert [each["url"][-2:] for each in await client.workers()] == ["@0", "@1"]
    namespace.delete("engine")
    await until_fleet(client)
    assert caplog.text.count("is no longer discovered") == 2
    assert f"127.0.0.1:{worker.port}" not in caplog.text


async def test_a_long_list_is_read_page_by_page(rig, namespace, watching, monkeypatch):
    monkeypatch.setattr(watch, "PAGE_PODS", 2)
    workers = [await rig.worker("http") for _ in range(5)]
    for number, worker in enumerate(workers):
        namespace.pod(f"engine-{number}", worker)

    await until_fleet(await watching(), *workers)


async def test_a_pod_with_the_largest_annotations_is_followed(rig, namespace, watching):
    first, large = await rig.worker("http"), await rig.worker("http")
    namespace.pod("first", first)
    client = await watching()
    await until_fleet(client, first)

    namespace.pod("large", large, annotations={"notes": "<" * 250_000})  # JSON writes each in six bytes.

    await until_fleet(client, first, large)
    assert await client.metric("smg_discovery_snapshot_errors_total") == 0
