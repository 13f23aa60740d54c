import math

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from herder.core.errors import WorkerError
from herder.core.events import REASONING, TEXT, Finish, PromptEcho, TokenLogprob
from tests.api.harness import DIALECTS, PROMPT, USAGE, answer, part, play, scripts, tool_call

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def whole(events, **fields):
    return ChatCompletion.model_validate(play("chat", events, **fields).json, strict=True)


def accumulated(events, **fields):
    output = play("chat", events, **WITH_USAGE, **fields)
    assert output.stream.endswith(b"\ndata: [DONE]\n\n")
    state = ChatCompletionStreamState()
    for chunk in output.chunks:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))
    return state.current_completion_snapshot


both_ways = pytest.mark.parametrize("reply", [whole, accumulated])


def essence(completion):
    return (
        completion.id,
        completion.usage,
        [
            (
                choice.index,
                choice.message.role,
                choice.message.content or "",
                getattr(choice.message, "reasoning_content", None),
                [
                    (call.id, call.function.name, call.function.arguments)
                    for call in choice.message.tool_calls or ()
                ],
                choice.message.function_call,
                choice.finish_reason,
                choice.logprobs and choice.logprobs.content,
            )
            for choice in completion.choices
        ],
    )


@settings(max_examples=40)
@given(
    scripts(), st.sampled_from([{}, {"logprobs": True, "top_logprobs": 1}, {"functions": [{"name": "f"}]}])
)
def test_a_stream_adds_up_to_the_whole_reply(script, fields):
    n, events = script
    assert essence(accumulated(events, n=n, **fields)) == essence(whole(events, n=n, **fields))


@both_ways
def test_reasoning_text_and_tool_calls(reply):
    events = answer(
        *part(REASONING, "h", "m"),
        *part(TEXT, "값", "🧪"),
        *part(tool_call("f", "a"), '{"x"', ":1}"),
        *part(tool_call("g", "b"), "{}"),
    )
    completion = reply(events)
    calls = [("a", "f", '{"x":1}'), ("b", "g", "{}")]
    assert essence(completion)[2] == [(0, "assistant", "값🧪", "hm", calls, None, "tool_calls", None)]
    # Field case 22: cached tokens are part of the prompt's.
    assert completion.usage.model_dump(exclude_none=True) == {
        "prompt_tokens": 1000,
        "completion_tokens": 7,
        "total_tokens": 1007,
        "prompt_tokens_details": {"cached_tokens": 896},
        "completion_tokens_details": {"reasoning_tokens": 2},
    }


@both_ways
@pytest.mark.parametrize("reason", ["length", "stop", "tool_calls"])
def test_a_tool_call_that_was_cut_off_finishes_with_length(reply, reason):
    events = answer(*part(tool_call("write"), '{"body":"def f(', complete=False), finish=Finish(reason))
    assert reply(events).choices[0].finish_reason == "length"


@both_ways
def test_legacy_functions_get_a_function_call(reply):
    (choice,) = reply(answer(*part(tool_call("f"), "{", "}")), functions=[{"name": "f"}]).choices
    assert choice.message.function_call.model_dump() == {"name": "f", "arguments": "{}"}
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)


@both_ways
def test_logprobs_are_finite_and_carry_the_bytes(reply):
    others = (TokenLogprob(2, b"a", -0.5), TokenLogprob(3, b"b", math.nan), TokenLogprob(4, b"c", -9.0))
    events = answer(("logprobs", 0, [TokenLogprob(1, b"\xea\xb0", -math.inf, others)]))
    (entry,) = reply(events, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert (entry.logprob, entry.bytes) == (-9999.0, [0xEA, 0xB0])
    assert [(top.token, top.logprob) for top in entry.top_logprobs] == [("a", -0.5), ("b", -9999.0)]


def test_token_ids_prompt_logprobs_and_the_matched_stop():
    scored = TokenLogprob(6, b"i", -2.0, (TokenLogprob(9, b"o", -1.0),))
    prompt = PromptEcho((5, 6), logprobs=[TokenLogprob(5, b"h", None), scored])
    tokens = [("token_ids", 0, [8]), *part(TEXT, "a"), ("token_ids", 0, [9])]
    events = answer(*tokens, finish=Finish("stop", ";"), prompt=prompt)
    fields = {"return_token_ids": True, "prompt_logprobs": 1}
    body = play("chat", events, **fields).json
    chunks = play("chat", events, stream=True, **fields).chunks
    for first, last in ((body, body), (chunks[0], chunks[-1])):
        assert first["prompt_token_ids"] == [5, 6]
        assert first["prompt_logprobs"][0] is None
        assert first["prompt_logprobs"][1]["9"] == {"logprob": -1.0, "rank": 1, "decoded_token": "o"}
        assert first["prompt_logprobs"][1]["6"]["logprob"] == -2.0
        assert last["choices"][0]["matched_stop"] == ";"
    assert body["choices"][0]["token_ids"] == [8, 9]
    assert [chunk["choices"][0].get("token_ids") for chunk in chunks] == [None, [8], [9]]


def test_usage_is_streamed_only_as_asked():
    events = answer(("token_ids", 0, [8, 9]), *part(TEXT, "a"))
    assert not any("usage" in chunk for chunk in play("chat", events, stream=True).chunks)
    options = {"include_usage": True, "continuous_usage_stats": True}
    output = play("chat", events, stream=True, stream_options=options)
    assert [chunk["usage"]["total_tokens"] for chunk in output.chunks] == [2, 4, 4, 1007]
    assert b"token_ids" not in output.stream


def test_the_sdk_skips_heartbeats():
    client = play("chat", [("heartbeat",), *answer(("heartbeat",), *part(TEXT, "a"))], stream=True).client()
    chunks = client.chat.completions.create(model="m", messages=[], stream=True)
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "a", None]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_stream_that_fails_raises_in_the_sdk_and_has_no_clean_end(dialect):
    # Field case 25
    events = [("begin", 0, PROMPT), ("open", 0, TEXT), ("delta", 0, "a"), ("fail", WorkerError("It died."))]
    output = play(dialect, events, stream=True)
    assert b"[DONE]" not in output.stream
    with pytest.raises(openai.APIError, match="It died") as caught:
        list(output.client().chat.completions.create(model="m", messages=[], stream=True))
    assert (caught.value.code, caught.value.type) == ("worker_error", "server_error")


def test_the_relay_reads_the_usage_of_a_whole_reply():
    read_usage = DIALECTS["chat"].read_usage
    assert read_usage(play("chat", answer()).body) == USAGE
    for body in (b"", b"[]", b'{"usage":null}', b'{"usage":{"prompt_tokens":"9","prompt_tokens_details":3}}'):
        assert read_usage(body) == type(USAGE)()
