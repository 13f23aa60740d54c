"""Tokenizers, profilers, the engines' metrics and the OpenAPI document."""

import re

from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

from herder.server.engine_metrics import merged
from tests.server.rig import eventually


async def add_tokenizer(client, **spec):
    """Its status, once it has loaded or failed."""
    added = await client.post("/v1/tokenizers", spec)
    assert (added.status, added.data["status"]) == (202, "pending")

    async def ended():
        status = (await client.get(f"/v1/tokenizers/{added.data['id']}/status")).data
        return status["status"] in ("completed", "failed") and status

    return await eventually(ended)


async def test_a_tokenizer_is_added_used_and_removed(rig):
    tokenizer = (await rig.worker()).tokenizer
    client = await rig.gateway()
    spec = {"name": "org/name", "source": str(tokenizer.folder)}

    status = await add_tokenizer(client, **spec)

    card = spec | {"id": status["id"], "vocab_size": tokenizer.vocab_size}
    assert (await client.get("/v1/tokenizers")).data == {"tokenizers": [card]}
    assert (await client.get("/v1/tokenizers/org/name")).data == card
    tokens = (await client.post("/v1/tokenize", {"model": "org/name", "prompt": "hello"})).data["tokens"]
    assert tokenizer.decode(tokens) == "hello"
    again = await client.post("/v1/tokenizers", spec)
    assert (again.status, again.data["id"]) == (409, status["id"])
    assert (await client.send("DELETE", f"/v1/tokenizers/{status['id']}")).data["success"] is True
    assert (await client.send("DELETE", "/v1/tokenizers/org/name")).status == 404
    assert (await client.get("/v1/tokenizers/org/name/status")).status == 404


async def test_an_added_tokenizer_serves_the_model_of_its_name(rig, tmp_path):
    worker = await rig.worker()
    client = await rig.gateway(worker, wait=False, disable_tokenizer_autoload=True)
    await client.until_statuses("ready")
    (template := tmp_path / "own.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    assert (await client.chat()).status == 503

    failed = await add_tokenizer(client, name="sim", source=str(tmp_path))
    assert (failed["status"], str(tmp_path) in failed["message"]) == ("failed", True)
    await add_tokenizer(
        client, name="sim", source=str(worker.tokenizer.folder), chat_template_path=str(template)
    )

    assert ((await client.chat()).status, worker.calls[-1].prompt) == (200, "[hello]")
    await client.send("DELETE", "/v1/tokenizers/sim")
    assert (await client.chat()).status == 503


async def test_a_workers_own_tokenizer_is_listed_and_stays(rig):
    client = await rig.gateway(await rig.worker())

    assert [each["name"] for each in (await client.get("/v1/tokenizers")).data["tokenizers"]] == ["sim"]
    assert (await client.send("DELETE", "/v1/tokenizers/sim")).status == 409
    assert (await client.post("/v1/tokenizers", {"name": "sim", "source": "x"})).status == 409
    assert (await client.post("/v1/tokenizers", {"name": "x"})).data["error"]["param"] == "source"


async def test_profilers_start_and_stop(rig):
    workers = [
        await rig.worker("http", profiler=True),
        await rig.worker("grpc", runtime="sglang", profiler=True),
    ]
    unable = [await rig.worker("http"), await rig.worker("grpc")]
    client = await rig.gateway(*workers, *unable)
    options = {"num_steps": 3, "activities": ["CPU"]}

    started = await client.post("/start_profile", options)
    assert (started.status, started.data["successful"]) == (206, [each.url for each in workers])
    assert [each["worker"] for each in started.data["failed"]] == [each.url for each in unable]
    assert [each.profiling for each in workers] == [options, options]

    stopped = await client.post("/stop_profile", {"url": workers[1].url})
    assert (stopped.status, stopped.data["workers_profiled"]) == (200, 1)
    assert [each.profiling for each in workers] == [options, None]
    odd = await client.post("/start_profile", {"url": workers[1].url, "merge": True})
    assert "'merge'" in odd.data["failed"][0]["error"]
    assert (await client.post("/stop_profile")).data["workers_profiled"] == 2
    assert (await client.post("/stop_profile", {"url": "http://127.0.0.1:1"})).status == 404
    assert (await client.post("/start_profile", {"num_steps": "3"})).data["error"]["param"] == "num_steps"


async def test_engine_metrics_name_each_server_once_and_leave_out_the_silent(rig):
    ranked, plain, dead = (
        await rig.worker("http", ranks=2),
        await rig.worker("http"),
        await rig.worker("http"),
    )
    client = await rig.gateway(f"{ranked.url}@0", f"{ranked.url}@1", plain, dead, await rig.worker("grpc"))
    await dead.stop()

    text = (await client.get("/engine_metrics")).raw

    (running,) = (each for each in text_string_to_metric_families(text) if each.name.endswith("_running"))
    assert running.name == "vllm:num_requests_running"
    places = [(sample.labels["worker_addr"], sample.labels["engine"]) for sample in running.samples]
    assert sorted(places) == sorted([(ranked.url, "0"), (ranked.url, "1"), (plain.url, "0")])
    await ranked.stop()
    await plain.stop()
    assert (await client.get("/engine_metrics")).status == 503


def test_merging_keeps_histograms_and_survives_a_page_of_something_else():
    text = b'# TYPE t histogram\nt_bucket{le="+Inf"} 2\nt_count 2\nt_sum 0.5\n'
    text += b"# TYPE n_total counter\nn_total 4\n"

    lines = merged({"a": text, "b": b"<html>Not here</html>", "c": text, "d": b"\xff"}).decode().splitlines()

    assert lines.count("# TYPE t histogram") == 1
    assert {'t_bucket{le="+Inf",worker_addr="a"} 2.0', 'n_total{worker_addr="c"} 4.0'} <= set(lines)


async def test_the_openapi_document_is_valid_and_true(rig):
    client = await rig.gateway(api_key="secret")

    document = (await client.get("/openapi.json")).data

    validate(document)
    assert {"/v1/chat/completions", "/v1/models/{model}", "/readiness"} <= document["paths"].keys()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            assert path not in operation["summary"], "The route needs a line in server/summaries.py"
            reply = await client.send(method, re.sub(r"\{\w+\}", "x", path))
            assert (reply.status == 401) == bool(operation["security"]), (method, path)
