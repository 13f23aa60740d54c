"""Rerank and classify."""

import pytest

DOCUMENTS = ["a blue whale", "the red fox runs", "a red door"]
RERANK = {"query": "red fox", "documents": DOCUMENTS}
TASKS = ("rerank", "classify")


@pytest.mark.parametrize(("runtime", "path"), [("vllm", "/v1/rerank"), ("sglang", "/rerank")])
async def test_every_engines_ranking_has_one_shape(rig, runtime, path):
    worker = await rig.worker("http", runtime=runtime, tasks=TASKS)
    client = await rig.gateway(worker, model_alias=("judge=sim",))

    whole = (await client.post(path, RERANK | {"model": "judge", "rid": "mine"})).data
    short = (await client.post(path, RERANK | {"top_k": 2, "return_documents": False})).data

    assert whole["results"] == [
        {"index": index, "score": score, "relevance_score": score, "document": DOCUMENTS[index]}
        | (
            {"meta_info": {"prompt_tokens": len(worker.calls[0].prompts[index])}}
            if runtime == "sglang"
            else {}
        )
        for index, score in ((1, 1.0), (2, 0.5), (0, 0.0))
    ]
    assert (whole["id"], whole["model"], worker.calls[0].request["model"]) == ("mine", "sim", "sim")
    assert [(each["index"], "document" in each) for each in short["results"]] == [(1, False), (2, False)]
    tokens = sum(map(len, worker.calls[0].prompts))
    assert whole["usage"]["prompt_tokens"] == tokens
    assert await client.metric("smg_router_tokens_total", endpoint="rerank", token_type="input") == 2 * tokens


@pytest.mark.parametrize(("runtime", "own_path"), [("vllm", "/classify"), ("sglang", "/v1/classify")])
async def test_classify_goes_to_the_engines_own_path(rig, runtime, own_path):
    worker = await rig.worker("http", runtime=runtime, tasks=TASKS)
    client = await rig.gateway(worker)

    body = {"input": [[5, 6], [5, 6, 7]], "use_activation": False}
    reply = await client.openai.post("/classify", body=body, cast_to=object)

    assert [each["label"] for each in reply["data"]] == ["even", "odd"]
    assert (worker.calls[0].path, worker.calls[0].request) == (own_path, body | {"model": "sim"})


async def test_workers_that_cannot_are_passed_over_and_not_blamed(rig):
    unable = [await rig.worker("http"), await rig.worker("grpc")]
    able = await rig.worker("http", tasks=TASKS)
    client = await rig.gateway(*unable, able, policy="round_robin", cb_failure_threshold=1)

    assert [(await client.post("/v1/rerank", RERANK)).status for _ in range(6)] == [200] * 6

    assert await client.metric("smg_worker_cb_outcomes_total", outcome="success") == 6
    assert await client.metric("smg_worker_cb_outcomes_total", outcome="failure") == 0
    assert await client.loads() == [0, 0, 0]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
async def test_a_route_that_no_worker_has_is_named(rig, protocol):
    client = await rig.gateway(await rig.worker(protocol))

    reply = await client.post("/v1/classify", {"input": "x"})

    assert (reply.status, reply.data["error"]["code"]) == (400, "unsupported_parameter")
    assert "'sim' do not serve /v1/classify" in reply.data["error"]["message"]


async def test_a_dead_worker_is_retried_and_a_false_ranking_is_refused(rig):
    worker = await rig.worker("http", tasks=TASKS)
    client = await rig.gateway(worker, retry_initial_backoff_ms=1)

    worker.die_after(1)
    assert (await client.post("/v1/rerank", RERANK)).data["results"][0]["index"] == 1
    assert [call.outcome for call in worker.calls] == ["failed", "ended"]
    for answer in (
        b'{"data": []}',
        b'[{"index": 3, "score": 1}]',
        b'[{"index": -1, "score": 1}]',
        b'[{"index": 0}]',
    ):
        worker.say_raw(answer, content_type="application/json")
        assert (await client.post("/v1/rerank", RERANK)).status == 502
    assert await client.loads() == [0]


async def test_bad_input_is_named_before_any_worker_sees_it(rig):
    worker = await rig.worker("http", tasks=TASKS)
    client = await rig.gateway(worker)

    for path, body, param in (
        ("/v1/rerank", RERANK | {"query": None}, "query"),
        ("/v1/rerank", RERANK | {"query": " "}, "query"),
        ("/v1/rerank", RERANK | {"documents": []}, "documents"),
        ("/v1/rerank", RERANK | {"documents": ["a"] * 16_385}, "documents"),
        ("/v1/rerank", RERANK | {"documents": ["a", 2]}, "documents[1]"),
        ("/v1/rerank", RERANK | {"top_n": -1}, "top_n"),
        ("/v1/rerank", RERANK | {"top_n": 1, "top_k": 2}, "top_k"),
        ("/v1/classify", {}, "input"),
    ):
        reply = await client.post(path, body)
        assert (reply.status, reply.data["error"]["param"]) == (400, param)
    assert not worker.calls


async def test_a_ranking_with_only_a_total_has_that_usage(rig):
    worker = await rig.worker("http", tasks=TASKS)
    client = await rig.gateway(worker)
    worker.say_raw(b'{"results": [], "usage": {"total_tokens": 31}}', content_type="application/json")

    usage = (await client.post("/v1/rerank", RERANK)).data["usage"]

    assert usage == {"prompt_tokens": 31, "completion_tokens": 0, "total_tokens": 31}
