import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import Completion

from herder.core.events import TEXT, Finish, PromptEcho, TokenLogprob
from tests.api.harness import answer, part, play, scripts


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of this whole API.
@settings(max_examples=40)
@given(scripts(starts=(TEXT,)), st.booleans(), st.sampled_from([None, 0, 1]))
def test_a_stream_adds_up_to_the_whole_reply(script, echo, logprobs):
    n, events = script
    fields = {"n": n, "echo": echo, "logprobs": logprobs}
    whole = Completion.model_validate(play("completions", events, **fields).json, strict=True)
    output = play("completions", events, stream=True, stream_options={"include_usage": True}, **fields)
    *chunks, last = output.client().completions.create(model="m", prompt="", stream=True)
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [
            choice.finish_reason
        ]
        assert (choice.logprobs is None) == (logprobs is None)
        for column, values in choice.logprobs or ():
            assert [
                v for piece in pieces if piece.logprobs for v in getattr(piece.logprobs, column)
            ] == values


def test_echoed_logprobs_point_into_the_text():
    pieces = [b"<s>", b" a", b" \xea", b"\xb0\x92"]
    entries = [TokenLogprob(i, piece, -1.0 if i else None) for i, piece in enumerate(pieces)]
    prompt = PromptEcho(range(4), text="a 값", logprobs=entries)
    generated = [
        TokenLogprob(7, "é".encode(), -2.0, (TokenLogprob(8, b"e", -0.5),)),
        TokenLogprob(9, b"!", -3.0),
    ]
    events = answer(("logprobs", 0, generated), *part(TEXT, "é!"), prompt=prompt)
    (choice,) = play("completions", events, echo=True, logprobs=1).json["choices"]
    assert choice["text"] == "a 값é!"
    assert choice["logprobs"]["tokens"] == ["<s>", " a", "bytes:\\x20\\xea", "bytes:\\xb0\\x92", "é", "!"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 3, 4]
    assert choice["logprobs"]["token_logprobs"] == [None, -1.0, -1.0, -1.0, -2.0, -3.0]
    assert choice["logprobs"]["top_logprobs"][0] is None
    assert choice["logprobs"]["top_logprobs"][4] == {"e": -0.5, "é": -2.0}


def test_a_prompt_can_be_scored_without_generating():
    prompt = PromptEcho(
        (1, 2), text="ab", logprobs=[TokenLogprob(1, b"a", None), TokenLogprob(2, b"b", -1.0)]
    )
    events = answer(prompt=prompt, finish=Finish("length"))
    fields = {"echo": True, "logprobs": 0, "max_tokens": 0}
    body, first_chunk = (
        play("completions", events, **fields).json,
        play("completions", events, stream=True, **fields).chunks[0],
    )
    for (choice,) in (body["choices"], first_chunk["choices"]):
        assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("ab", [None, -1.0])


def test_choices_of_a_batch_come_in_order_whichever_finishes_first():
    events = []
    for choice in (3, 1, 0, 2):
        events += [("begin", choice, PromptEcho(text="ab"[choice // 2])), ("finish", choice, Finish("stop"))]
    body = play("completions", [*events, answer()[-1]], prompt=["a", "b"], n=2, echo=True).json
    assert [(choice["index"], choice["text"]) for choice in body["choices"]] == list(enumerate("aabb"))
