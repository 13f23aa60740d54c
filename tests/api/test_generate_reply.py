from hypothesis import given, settings
from hypothesis import strategies as st

from herder.core.events import TEXT, Finish, PromptEcho, TokenLogprob, Usage
from tests.api.harness import DIALECTS, answer, part, play, scripts

EVENTS = answer(("token_ids", 0, [8, 9]), *part(TEXT, "a", "b"), finish=Finish("length", completion_tokens=2))


@settings(max_examples=40)
@given(scripts(starts=(TEXT,)), st.booleans())
def test_a_streams_last_event_is_the_whole_reply(script, logprobs):
    n, events = script
    fields = {"text": ["a"] * n, "return_logprob": logprobs, "top_logprobs_num": 1}
    chunks = play("generate", events, stream=True, **fields).chunks
    for index, result in enumerate(play("generate", events, **fields).json):
        own = [chunk for chunk in chunks if chunk["index"] == index]
        ids = []
        for chunk in own:
            ids += chunk["output_ids"]
            assert result["text"].startswith(chunk["text"])
            assert chunk["meta_info"]["completion_tokens"] == len(ids)
            assert (chunk["meta_info"]["finish_reason"] is None) == (chunk is not own[-1])
        del own[-1]["meta_info"]["e2e_latency"], result["meta_info"]["e2e_latency"]
        assert own[-1] | {"output_ids": ids} == result | {"index": index}


def test_one_prompt_gives_an_object_and_a_batch_gives_an_array():
    output = play("generate", EVENTS)
    assert (output.json["text"], output.json["output_ids"]) == ("ab", [8, 9])
    assert output.json["meta_info"]["finish_reason"] == {"type": "length", "length": 2}
    batch = play("generate", EVENTS, input_ids=[[1]])
    assert [result["text"] for result in batch.json] == ["ab"]
    for body in (output.body, batch.body):
        assert DIALECTS["generate"].read_usage(body) == Usage(2, 2, 1)


def test_input_logprobs_start_where_asked():
    entries = [TokenLogprob(1, b"a", None), TokenLogprob(2, b"b", -1.0, (TokenLogprob(3, b"c", -0.5),))]
    events = answer(prompt=PromptEcho((1, 2), logprobs=entries))

    def meta(**fields):
        return play("generate", events, return_logprob=True, **fields).json["meta_info"]

    assert meta()["input_token_logprobs"] == []
    assert meta(logprob_start_len=1)["input_token_logprobs"] == [[-1.0, 2, None]]
    full = meta(logprob_start_len=0, top_logprobs_num=1, return_text_in_logprobs=True)
    assert full["input_token_logprobs"] == [[None, 1, "a"], [-1.0, 2, "b"]]
    assert full["input_top_logprobs"] == [None, [[-0.5, 3, "c"]]]
    (last,) = play("generate", events, stream=True, return_logprob=True, logprob_start_len=1).chunks
    assert last["meta_info"]["input_token_logprobs"] == [[-1.0, 2, None]]
