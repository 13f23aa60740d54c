"""Workers that refuse, fail, die or freeze."""

import asyncio

import openai
import pytest

from tests.server.rig import HELLO, events_of, eventually, streamed_text

USAGE = {"stream_options": {"include_usage": True}}


async def pair(rig, protocol="grpc", **settings):
    """Two workers, of which the first gets every request while it is well."""
    first, second = await rig.worker(protocol), await rig.worker(protocol)
    return first, second, await rig.gateway(first, second, policy="passthrough", **settings)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["error", "busy", "cut", "stopped"])
async def test_a_failure_before_any_output_is_retried_elsewhere(rig, protocol, fault, stream):
    first, second, client = await pair(rig, protocol)
    if fault == "stopped":
        await first.stop()
    elif fault == "cut":
        first.die_after(None, times=None)
    else:
        first.fail(500 if fault == "error" else 429)

    reply = await client.chat(stream=stream, max_tokens=4)

    text = streamed_text(events_of(reply.raw)) if stream else reply.data["choices"][0]["message"]["content"]
    assert text == second.expected(HELLO, 4)
    assert reply.headers["x-smg-routed-worker-id"] == (await client.workers())[1]["id"]
    assert await client.loads() == [0, 0]


async def test_an_error_event_that_opens_a_stream_is_retried(rig):
    first, second, client = await pair(rig, "http")
    first.say_raw(b'data: {"error": {"message": "engine dead", "code": 500}}\n\n', b"data: [DONE]\n\n")

    assert streamed_text(events_of((await client.chat(stream=True, max_tokens=4)).raw)) == second.expected(
        HELLO, 4
    )


async def test_each_attempt_has_its_own_id(rig):
    first, second, client = await pair(rig)
    first.fail(500)

    await client.chat({"x-request-id": "same"})

    assert first.calls[0].request.request_id != second.calls[0].request.request_id


@pytest.mark.parametrize(("status", "answer", "retried"), [(400, 400, 0), (429, 200, 5), (503, 200, 5)])
async def test_neither_a_clients_mistake_nor_a_busy_worker_opens_a_breaker(
    rig, protocol, status, answer, retried
):
    first, second, client = await pair(rig, protocol, cb_failure_threshold=2)
    first.fail(status, "Not this one", times=None)

    replies = [await client.chat() for _ in range(5)]

    assert {reply.status for reply in replies} == {answer}
    assert (len(first.calls), len(second.calls)) == (5, retried)
    assert (await client.workers())[0]["circuit_breaker"] == "closed"


async def test_a_breaker_opens_on_failures_and_a_probe_brings_the_worker_back(rig, protocol):
    first, _, client = await pair(rig, protocol, cb_failure_threshold=2, cb_success_threshold=1)
    first.fail(500, times=2)

    assert [(await client.chat()).status for _ in range(2)] == [200, 200]
    assert await client.metric("smg_worker_cb_transitions_total", to="open") == 1

    await client.until_metric("smg_worker_cb_state", 2, worker=first.url)
    await client.chat()
    assert (len(first.calls), await client.metric("smg_worker_cb_state")) == (3, 0)


async def test_attempts_are_limited_and_the_last_error_is_shown(rig, protocol):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, retry_max_retries=3, retry_initial_backoff_ms=1)
    worker.fail(500, "Out of memory", times=None)

    reply = await client.chat()

    assert (reply.status, reply.data["error"]["message"], len(worker.calls)) == (500, "Out of memory", 3)


async def test_retries_stop_when_their_budget_is_spent(rig):
    worker = await rig.worker("http")
    client = await rig.gateway(
        worker, retry_initial_backoff_ms=0, retry_budget_ratio=0, disable_circuit_breaker=True
    )
    worker.fail(500, times=None)

    await asyncio.gather(*(client.chat() for _ in range(60)))

    assert len(worker.calls) == 60 + 100


async def test_a_fleet_that_is_down_is_a_503_that_hides_its_addresses(rig, protocol):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, retry_initial_backoff_ms=1)
    await worker.stop()

    reply = await client.chat()

    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    assert str(worker.port) not in reply.raw


@pytest.mark.parametrize("fault", ["die", "end", "error"])
async def test_a_stream_continues_on_another_worker(rig, fault):  # Field case 25
    first, second, client = await pair(rig)
    {"die": first.die_after, "end": first.end_after, "error": lambda n: first.fail(500, after=n)}[fault](3)

    events = events_of((await client.chat(stream=True, max_tokens=10, min_tokens=5, **USAGE)).raw)

    prompt, resumed = first.calls[0].prompt_ids, second.calls[0]
    assert (streamed_text(events), events[-1]) == (first.expected(HELLO, 10), "[DONE]")
    assert resumed.prompt_ids == prompt + first.calls[0].sent[:3]
    assert (resumed.request.sampling_params.max_tokens, resumed.request.sampling_params.min_tokens) == (7, 2)
    assert (events[-2]["usage"]["prompt_tokens"], events[-2]["usage"]["completion_tokens"]) == (
        len(prompt),
        10,
    )
    assert await client.metric("herder_migrations_total") == 1


async def test_a_stop_string_is_found_across_a_migration(rig):
    first, second, client = await pair(rig)
    first.say(["one ST", "never"])
    first.die_after(1)
    second.say(["OP two"])

    assert streamed_text(events_of((await client.chat(stream=True, stop="STOP")).raw)) == "one "


async def test_a_worker_that_dies_after_its_last_token_needs_no_successor(rig):
    first, second, client = await pair(rig)
    first.die_after(4)

    choice = (await client.chat(max_tokens=4)).data["choices"][0]

    assert (choice["message"]["content"], choice["finish_reason"]) == (first.expected(HELLO, 4), "length")
    assert not second.calls


UNRESUMABLE = [
    {"response_format": {"type": "json_object"}},
    {"frequency_penalty": 1},
    {"presence_penalty": 1},
]


@pytest.mark.parametrize("fields", UNRESUMABLE)
async def test_a_stream_that_cannot_continue_fails_in_the_sdk(rig, fields):  # Field case 25
    first, second, client = await pair(rig)
    first.die_after(3)

    stream = await client.openai.chat.completions.create(model="sim", messages=HELLO, stream=True, **fields)

    with pytest.raises(openai.APIError, match="worker failed"):
        [chunk async for chunk in stream]
    assert not second.calls


async def test_an_unseen_answer_that_cannot_continue_starts_again(rig):
    first, second, client = await pair(rig)
    first.die_after(3)

    reply = (await client.chat(max_tokens=6, frequency_penalty=1)).data

    assert reply["choices"][0]["message"]["content"] == first.expected(HELLO, 6)
    assert (second.calls[0].prompt_ids, reply["usage"]["completion_tokens"]) == (first.calls[0].prompt_ids, 6)


@pytest.mark.parametrize("fault", ["die", "end", "done"])
@pytest.mark.parametrize(
    ("path", "fields"), [("chat/completions", {"messages": HELLO}), ("completions", {"prompt": "a"})]
)
async def test_a_relayed_stream_that_is_cut_never_looks_finished(rig, fault, path, fields):  # Field case 25
    first, second, client = await pair(rig, "http")
    first.die_after(3) if fault == "die" else first.end_after(3, done=fault == "done")

    events = events_of((await client.post(f"/v1/{path}", fields | {"stream": True})).raw)

    assert "[DONE]" not in events
    assert (events[-1]["error"]["code"], len(second.calls)) == ("worker_error", 0)


async def test_migration_can_be_switched_off(rig):
    first, _, client = await pair(rig, disable_migration=True)
    first.die_after(3)

    assert "error" in events_of((await client.chat(stream=True)).raw)[-1]


async def test_one_choice_that_fails_aborts_the_others(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker)
    worker.hold(times=2)
    worker.fail(400, after=1, times=3)

    reply = await client.chat(n=3)

    assert reply.status == 400
    await worker.idle()
    assert (sum(call.aborted for call in worker.calls), await client.loads()) == (2, [0])


async def test_a_frozen_worker_is_noticed_and_its_requests_go_on_elsewhere(rig, protocol):
    quick = {"worker_stall_secs": 0.05, "health_check_timeout_secs": 0.5, "health_failure_threshold": 2}
    first, second, client = await pair(rig, protocol, **quick)
    first.hold(after=2)
    pending = asyncio.create_task(client.chat(max_tokens=6))
    await first.called(sent=2)

    first.freeze()

    assert (await pending).data["choices"][0]["message"]["content"] == second.expected(HELLO, 6)
    await client.until_statuses("not_ready", "ready")
    first.thaw()
    await client.until_statuses("ready", "ready")


async def test_a_worker_that_is_only_slow_keeps_its_request(rig, protocol):
    first, second, client = await pair(rig, protocol, worker_stall_secs=0.02)
    hold = first.hold()
    pending = asyncio.create_task(client.chat())

    async def checked_often():
        return await client.metric("smg_worker_health_checks_total", result="success") >= 5

    await eventually(checked_often)
    hold.release()
    assert ((await pending).status, len(second.calls)) == (200, 0)


async def test_a_restarted_worker_gets_traffic_again(rig, protocol):
    first, _, client = await pair(rig, protocol, cb_failure_threshold=1, cb_timeout_duration_secs=600)
    await first.stop()
    assert (await client.chat()).status == 200
    await client.until_statuses("not_ready", "ready")

    await first.start()

    await client.until_statuses("ready", "ready")
    await client.chat()
    assert len(first.calls) == 1


async def test_a_worker_that_passes_checks_but_cuts_replies_opens_its_breaker(rig, protocol):
    first, _, client = await pair(rig, protocol, cb_failure_threshold=3)
    first.die_after(1, times=None)

    async def opened():
        assert (await client.chat()).status == 200
        return await client.metric("smg_worker_cb_transitions_total", to="open")

    await eventually(opened)


async def test_a_worker_that_passes_checks_but_hangs_opens_its_breaker(rig):
    first, _, client = await pair(rig, cb_failure_threshold=1, request_timeout_secs=2)
    first.hold()

    assert (await client.chat()).status == 504
    assert await client.metric("smg_worker_cb_transitions_total", to="open") == 1


async def test_one_request_with_many_choices_opens_no_breaker(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker, cb_failure_threshold=2, retry_initial_backoff_ms=0)
    worker.fail(500, times=None)

    assert (await client.chat(n=16)).status == 500
    assert await client.metric("smg_worker_cb_outcomes_total", outcome="failure") == 1


async def test_more_dead_workers_than_attempts_lose_no_request(rig):
    workers = [await rig.worker("http") for _ in range(5)]
    client = await rig.gateway(*workers, policy="passthrough", retry_max_retries=2)
    for worker in workers[:-1]:
        await worker.stop()

    assert (await client.chat()).status == 200


async def test_a_dying_engine_that_fails_its_whole_queue_loses_no_request(rig):
    first, _, client = await pair(rig, "http", retry_budget_ratio=0)
    hold = first.hold(head=True)
    first.fail(500, times=None)
    replies = asyncio.gather(*(client.chat() for _ in range(150)))
    await first.called(150)

    hold.release()

    assert {reply.status for reply in await replies} == {200}


async def test_an_unseen_answer_starts_again_on_the_other_lane(rig):
    grpc, http = await rig.worker("grpc"), await rig.worker("http")
    client = await rig.gateway(
        grpc, http, disable_migration=True, retry_max_retries=2, retry_initial_backoff_ms=0
    )
    grpc.fail(500, after=3, times=None)

    replies = [(await client.chat(max_tokens=6)).data for _ in range(2)]

    assert [reply["choices"][0]["message"]["content"] for reply in replies] == [http.expected(HELLO, 6)] * 2
    assert grpc.calls


async def test_a_stream_waits_for_its_only_worker_to_return(rig, monkeypatch):
    monkeypatch.setattr("herder.pipeline.attempts.RESUME_WAIT_SECS", 60)
    worker = await rig.worker()
    client = await rig.gateway(worker)
    worker.hold(after=3, times=1)

    body = {"messages": HELLO, "stream": True, "max_tokens": 8}
    async with client.session.post(f"{client.url}/v1/chat/completions", json=body) as reply:
        await worker.stop()
        await client.until_statuses("not_ready")
        await worker.start()
        assert streamed_text(events_of(await reply.text())) == worker.expected(HELLO, 8)


async def test_a_worker_restarted_with_another_model_never_answers_for_the_old_one(rig):
    old = await rig.worker(model="old")
    client = await rig.gateway(old, policy="round_robin")

    await old.stop()
    new = await rig.worker(model="new", port=old.port)

    assert ((await client.chat(model="old")).status in (404, 503), new.calls) == (True, [])
