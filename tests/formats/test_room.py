import re

import pytest
from msgspec.structs import replace
from tokenizers import AddedToken, Tokenizer

from herder.core.errors import InvalidRequest
from herder.formats.markup import Markup
from herder.formats.room import LEAST_CHARS, Room
from tests.formats.models import (
    byte_level,
    chat,
    completion,
    load,
    say,
    sentencepiece,
    wordpiece,
    write_model,
)

ROOM = Room(1000, "prompt")


def looks_at(text, room, chars_per_token):
    looks = []

    def encode(start):
        looks.append(len(start))
        return range(len(start) // chars_per_token)

    try:
        room.check_text(text, encode)
    except InvalidRequest:
        return looks, "refused"
    return looks, "passed"


def test_only_as_much_is_tokenized_as_settles_it():
    assert looks_at("a" * 10**7, ROOM, 4) == ([LEAST_CHARS], "refused")
    assert looks_at("a" * 10**7, ROOM, 100) == ([LEAST_CHARS, 2 * LEAST_CHARS], "refused")
    assert looks_at("a" * 4 * 10**6, Room(10**6, "prompt"), 4) == ([], "passed")


@pytest.mark.parametrize("tokenizer", [byte_level, sentencepiece, wordpiece])
@pytest.mark.parametrize("markup", [None, Markup({}, ["<|turn|>"])])
def test_the_count_in_a_refusal_is_no_more_than_the_real_one(tmp_path, tokenizer, markup):
    format, text = load(write_model(tmp_path, tokenizer())), "Hello <|turn|> 你好 fox " * 7000

    for request in (completion(text), chat(say("user", text))):
        with pytest.raises(InvalidRequest) as refusal:
            format.render(request, markup, ROOM)

        least = int(re.search(r"is 1000 tokens, .* at least (\d+) tokens", refusal.value.message)[1])
        assert 1000 < least <= len(format.render(request, markup)[0].ids)


def test_a_batch_is_tokenized_no_further_than_its_first_prompt_that_is_too_long(tmp_path):
    format, text = load(write_model(tmp_path, byte_level())), "fox " * 2000
    length = len(format.render(completion(text))[0].ids)
    # Reaching the empty one would be another refusal.
    request = replace(completion(text), prompts=["Hello", text, ""])

    with pytest.raises(InvalidRequest, match=f"is 1000 tokens, but the prompt has {length}$"):
        format.render(request, None, ROOM)


def test_a_long_text_of_few_tokens_is_served(tmp_path):
    tokenizer = Tokenizer.from_str(byte_level())
    tokenizer.add_special_tokens([AddedToken("<l>", lstrip=True, normalized=False)])
    format = load(write_model(tmp_path, tokenizer.to_str()))
    request = completion("Hello" + " " * 3 * LEAST_CHARS + "<l>")

    (prompt,) = format.render(request, None, ROOM)

    assert len(prompt.ids) < 10
    assert [prompt] == format.render(request)
