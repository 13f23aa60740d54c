import itertools
import json
import random
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fastokens
import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

from herder.core.errors import InvalidRequest, SetupError
from herder.core.prompt import pack_ids
from herder.core.request import Templating
from herder.formats.tokenizing import tiktoken_model
from herder.formats.tokenizing.segments import SegmentCache, token_pattern
from tests.formats.models import (
    BOS,
    EOS,
    byte_level,
    chat,
    completion,
    load,
    sentencepiece,
    tiktoken_ranks,
    wordpiece,
    write_kimi,
    write_model,
)

FRAGMENTS = [
    "<s>",
    "</s>",
    "<|turn|>",
    "<l>",
    "<r>",
    "<n>",
    "<s>x",
    " ",
    "  ",
    "\n",
    "Hello",
    "a",
    "12",
    "你",
    "<",
    "'s",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)


def with_odd_tokens(source):
    tokenizer = Tokenizer.from_str(source)
    tokenizer.add_tokens(
        [
            AddedToken("<l>", lstrip=True, normalized=False),
            AddedToken("<r>", rstrip=True, normalized=False),
            AddedToken("<s>x", normalized=False),
            AddedToken("<n>", normalized=True),
        ]
    )
    return tokenizer.to_str()


def with_metaspace():
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    return json.dumps(json.loads(sentencepiece()) | {"normalizer": None, "pre_tokenizer": metaspace})


def unloadable(*_):
    raise ValueError("unsupported")


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("build", [byte_level, sentencepiece, with_metaspace, wordpiece])
def test_ids_equal_the_references(tmp_path, monkeypatch, build, fast):
    source = with_odd_tokens(build())
    if not fast:
        monkeypatch.setattr(fastokens, "Tokenizer", type("Absent", (), {"from_json_str": unloadable}))
    tokenizer = load(write_model(tmp_path, source)).tokenizer
    reference = Tokenizer.from_str(source)
    reference.no_truncation()
    reference.no_padding()
    assert fast or tokenizer.encoder_name == "tokenizers, cached"

    @given(TEXTS, st.booleans())
    def check(text, special):
        assert list(tokenizer.encode(text, special)) == reference.encode(text, add_special_tokens=special).ids

    check()


@pytest.mark.parametrize(("cache", "name"), [(2**20, "fastokens, cached"), (0, "fastokens")])
def test_a_byte_level_tokenizer_takes_the_fast_path(tmp_path, cache, name):
    assert load(write_model(tmp_path), tokenizer_cache_l1_max_memory=cache).tokenizer.encoder_name == name


def test_a_fast_encoder_that_differs_is_not_used(tmp_path, monkeypatch):
    fields = json.loads(byte_level())
    fields["pre_tokenizer"]["add_prefix_space"] = True
    wrong = fastokens.Tokenizer.from_json_str(json.dumps(fields))
    monkeypatch.setattr(fastokens, "Tokenizer", type("Wrong", (), {"from_json_str": lambda _: wrong}))
    tokenizer = load(write_model(tmp_path)).tokenizer
    assert tokenizer.encoder_name == "tokenizers, cached"
    assert tokenizer.decode(tokenizer.encode("Hello")) == "Hello"


def test_the_cache_encodes_only_new_segments_and_stays_within_its_bytes():
    encoded = []
    cache = SegmentCache(
        lambda text: encoded.append(text) or pack_ids(list(text.encode())), ["|"], ["|"], 2000
    )
    cache("a|b")
    assert list(cache("a|b|c")) == list(b"a|b|c")
    assert encoded == ["a", "|b", "|c"]
    texts = [f"a|{number % 50}|{'x' * (number % 7) * 100}" for number in range(400)]
    with ThreadPoolExecutor(4) as pool:
        assert [bytes(list(ids)).decode() for ids in pool.map(cache, texts)] == texts
    assert 0 < cache.bytes <= 2000


@given(st.lists(st.text("ab.", min_size=1, max_size=4), min_size=1), st.text("ab.c"))
def test_the_token_pattern_finds_the_leftmost_longest_token(tokens, text):
    plain = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    assert token_pattern(tokens).findall(text) == re.findall(plain, text)


@pytest.fixture(scope="module", params=[byte_level, wordpiece, "tiktoken"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return load(write_kimi(folder) if request.param == "tiktoken" else write_model(folder, request.param()))


# Field case 27
def test_other_threads_run_while_a_long_text_is_encoded(model):
    started, seen = threading.Event(), threading.Event()

    def encode_until_seen():
        started.set()
        for number in range(500):
            model.tokenizer.encode(f"Hello {number} " * 10_000)
            if seen.is_set():
                return True
        return False

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now this thread runs only if the encoder gives way.
    try:
        with ThreadPoolExecutor(1) as pool:
            gave_way = pool.submit(encode_until_seen)
            started.wait()
            seen.set()
    finally:
        sys.setswitchinterval(interval)
    assert gave_way.result()


def test_a_lone_surrogate_is_refused(model):
    with pytest.raises(InvalidRequest, match=r"lone surrogate, U\+D83D"):
        model.render(completion("cut \ud83d"))


@pytest.mark.parametrize("token", [-1, 5000, 2**70])
def test_an_id_outside_the_vocabulary_is_refused(model, token):
    with pytest.raises(InvalidRequest, match=f"{token} is outside the vocabulary"):
        model.render(completion([5] * 20000 + [token]))
    with pytest.raises(InvalidRequest, match="outside the vocabulary"):
        model.tokenizer.decode([token])


@pytest.mark.parametrize("empty", ["", []])
def test_an_empty_prompt_is_refused(model, empty):
    with pytest.raises(InvalidRequest, match="empty"):
        model.render(completion("Hello", empty))


def test_special_tokens_are_added_to_plain_text_only_unless_the_caller_says(tmp_path):
    model = load(write_model(tmp_path, sentencepiece()))

    def count_bos(build, *content, add=None):
        return model.render(build(*content, templating=Templating(add_special_tokens=add)))[0].ids.count(BOS)

    assert [
        count_bos(completion, "a"),
        count_bos(completion, "a", add=False),
        count_bos(completion, [EOS]),
    ] == [1, 0, 0]
    assert [count_bos(chat), count_bos(chat, add=True)] == [1, 2]


@pytest.mark.parametrize("fast", [True, False])
def test_tiktoken_ids_equal_the_librarys(tmp_path, monkeypatch, fast):
    if not fast:
        monkeypatch.setattr(fastokens, "Tokenizer", type("Absent", (), {"from_tiktoken": unloadable}))
    model = load(write_kimi(tmp_path))
    tokenizer, ranks = model.tokenizer, {piece: rank for rank, piece in enumerate(tiktoken_ranks())}
    first = len(ranks)
    assert tokenizer.encoder_name == ("fastokens, cached" if fast else "tiktoken, cached")
    assert (tokenizer.vocab_size, model.eos_token_ids) == (first + 256, {first + 1})

    ids = list(tokenizer.encode(f"[BOS]Hello a你<|tool_call_begin|><|reserved_token_{first + 2}|>", True))
    # Han characters are split from the letters before them.
    assert ids == [first, ranks[b"Hello"], 32, 97, ranks["你".encode()], first + 11, first + 2]
    assert tokenizer.decode(ids) == "Hello a你<|tool_call_begin|>"

    reference = tiktoken.Encoding(
        "kimi", pat_str=tiktoken_model._PATTERN, mergeable_ranks=ranks, special_tokens={}
    )

    @given(TEXTS)
    def check(text):
        assert list(tokenizer.encode(text)) == reference.encode(text)

    check()


def test_long_runs_are_cut_where_kimis_tokenizer_cuts_them():
    generator = random.Random(0)
    for _ in range(30):
        lengths = generator.choices([1, 7, 24_999, 25_000, 25_001, 50_000, 60_000], k=5)
        runs = [character * length for character, length in zip(itertools.cycle("a "), lengths)]
        starts = itertools.accumulate(lengths, initial=0)
        cuts = [
            cut for start, end in itertools.pairwise(starts) for cut in range(start + 25_000, end, 25_000)
        ]
        pieces = tiktoken_model._cut_runs("".join(runs))
        assert list(itertools.accumulate(map(len, pieces))) == [*cuts, sum(lengths)]


def test_a_tiktoken_file_of_another_family_is_refused(tmp_path):
    (write_kimi(tmp_path) / "tokenizer_config.json").write_text("{}")
    with pytest.raises(SetupError, match="pattern is unknown"):
        load(tmp_path)
