import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.core.events import TEXT, Finish, TokenLogprob
from herder.core.job import JobEnd, Logprob
from herder.core.request import Decoding, Sampling, Templating
from herder.formats.parts import PlainText
from herder.formats.reader import TextReader
from tests.formats.models import (
    BOS,
    EOS,
    TURN,
    Recording,
    chat,
    completion,
    load,
    say,
    sentencepiece,
    write_model,
)

STOP, LENGTH = JobEnd("stop"), JobEnd("length")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(write_model(tmp_path_factory.mktemp("model")))


def read(model, request, batches, end=STOP):
    events = Recording()
    reader = model.reader(request, model.render(request)[0], 0, events)
    reader.begin(0, None)
    if all(reader.feed(batch, None) for batch in batches):
        reader.finish(end)
    assert reader.completion_tokens == events.ending.completion_tokens
    return events


def singly(model, text):
    return [[token] for token in model.tokenizer.encode(text)]


def test_a_reply_is_one_text_part_and_its_eos_is_counted_but_not_shown(model):
    request = chat(decoding=Decoding(skip_special_tokens=False))
    assert read(model, request, singly(model, "Hello world</s>")).events[1:] == [
        ("open", TEXT),
        ("delta", "Hello"),
        ("delta", " world"),
        ("close", True),
        ("finish", Finish("stop", None, 3)),
    ]


def test_an_empty_reply_has_no_part(model):
    assert [event[0] for event in read(model, chat(), [[EOS]]).events] == ["begin", "finish"]


def test_a_cut_off_reply_is_incomplete_and_keeps_its_held_text(model):
    events = read(model, chat(decoding=Decoding(stop=(" world!",))), singly(model, "Hello world"), LENGTH)
    assert (events.text, events.values("close"), events.ending.reason) == ("Hello world", [False], "length")


@pytest.mark.parametrize(("include_stop", "text"), [(False, "Hello"), (True, "Hello world")])
def test_the_callers_stop_token_is_reported(model, include_stop, text):
    batches = singly(model, "Hello world")
    (world,) = batches[-1]
    request = chat(sampling=Sampling(stop_token_ids=(world,)), decoding=Decoding(include_stop=include_stop))
    events = read(model, request, batches)
    assert (events.text, events.ending) == (text, Finish("stop", world, 2))


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_an_eos_that_the_engine_did_not_stop_at_is_text(model, ignore_eos):
    request = chat(sampling=Sampling(ignore_eos=ignore_eos), decoding=Decoding(skip_special_tokens=False))
    assert read(model, request, singly(model, "a</s>b</s>"), LENGTH).text == "a</s>b</s>"


def test_special_tokens_and_ids_past_the_vocabulary_give_no_text(model):
    assert read(model, chat(), [[TURN, 10**6], *singly(model, "Hello")]).text == "Hello"


@given(cuts=st.sets(st.integers(1, 20)), include_stop=st.booleans())
def test_a_stop_string_ends_the_choice_at_its_token_however_tokens_are_batched(model, cuts, include_stop):
    ids = list(model.tokenizer.encode("Hello 값 world, the quick"))
    edges = [0, *sorted(cuts), 99]
    request = chat(decoding=Decoding(stop=("quick", "값 wo"), include_stop=include_stop, token_ids=True))
    events = read(model, request, [ids[start:end] for start, end in itertools.pairwise(edges)])
    used = len(model.tokenizer.encode("Hello 값 world"))
    assert events.text == ("Hello 값 wo" if include_stop else "Hello ")
    assert events.ending == Finish("stop", "값 wo", used)
    assert [token for batch in events.values("token_ids") for token in batch] == ids[:used]


@pytest.mark.parametrize(("min_tokens", "text"), [(1, "Hello"), (2, "Hello world")])
def test_stop_strings_wait_for_min_tokens(model, min_tokens, text):
    request = chat(sampling=Sampling(min_tokens=min_tokens), decoding=Decoding(stop=(" world",)))
    assert read(model, request, singly(model, "Hello world world world")).text == text


def test_logprobs_carry_bytes_come_before_their_text_and_end_at_a_stop(model):
    request, events = chat(decoding=Decoding(stop=("값",)), sampling=Sampling(logprobs=1)), Recording()
    ids = model.tokenizer.encode("a값b")
    reader = model.reader(request, model.render(request)[0], 0, events)
    assert not reader.feed(ids, [Logprob(token, -1.0, ((EOS, -2.0),)) for token in ids])
    assert [event[0] for event in events.events] == ["logprobs", "open", "delta", "close", "finish"]
    (entries,) = events.values("logprobs")
    assert [entry.piece for entry in entries] == [b"a", b"\xea", b"\xb0", b"\x92"]
    assert entries[0].alternatives == (TokenLogprob(EOS, b"</s>", -2.0),)


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_plain_prompt_is_echoed(model, as_ids):
    ids = model.tokenizer.encode("Hello world")
    request, events = completion(list(ids) if as_ids else "Hello world"), Recording()
    model.reader(request, model.render(request)[0], 0, events).begin(
        1, [Logprob(ids[0], None), Logprob(ids[1], -3)]
    )
    (echo,) = events.values("begin")
    assert (echo.ids, echo.cached_tokens, echo.text) == (ids, 1, "Hello world")
    assert [(entry.piece, entry.logprob) for entry in echo.logprobs] == [(b"Hello", None), (b" world", -3)]


def test_a_new_turn_loses_its_first_space_and_a_continuation_keeps_it(tmp_path):
    model = load(write_model(tmp_path, sentencepiece()))
    continued = Templating(add_generation_prompt=False, continue_final_message=True)
    requests = [chat(), completion("Hello"), chat(say("assistant", "Hello"), templating=continued)]
    assert [read(model, each, singly(model, "world")).text for each in requests] == [
        "world",
        " world",
        " world",
    ]


def test_a_part_writer_sees_the_special_tokens_that_it_keeps(model):
    class Keeping(PlainText):
        kept_tokens = frozenset({TURN})

    request, events = chat(), Recording()
    vocabulary, prompt = model.tokenizer.vocabulary, model.render(request)[0]
    TextReader(vocabulary, model.eos_token_ids, request, prompt, 0, events, Keeping(0, events)).feed(
        [BOS, TURN], None
    )
    assert events.text == "<|turn|>"
