import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from herder.formats.detokenizer import OpaqueVocabulary, TableVocabulary
from tests.formats.models import BOS, byte_level, load, sentencepiece, wordpiece, write_model

TEXTS = st.lists(
    st.sampled_from([" ", "Hello", " world", "값", "🧪", "鱻", "é", "\n", "<s>", "</s>", ".", "'s"])
).map("".join)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Our vocabulary and the reference, by kind."""
    made = {}
    for build in (byte_level, sentencepiece, wordpiece):
        reference = Tokenizer.from_str(build())
        reference.no_truncation()
        reference.no_padding()
        made[build.__name__] = (
            load(write_model(tmp_path_factory.mktemp("m"), build())).tokenizer.vocabulary,
            reference,
        )
    table, reference = made["byte_level"]
    opaque = OpaqueVocabulary(lambda ids: reference.decode(ids, False), table.size, table.special_ids)
    return made | {"opaque": (opaque, reference)}


def deltas(vocabulary, ids, skip=True, after=()):
    detokenizer = vocabulary.detokenizer(vocabulary.special_ids if skip else frozenset(), after)
    return [*map(detokenizer.step, ids), detokenizer.flush()]


def test_known_decoders_become_tables(pairs):
    kinds = [type(pairs[kind][0]) for kind in ("byte_level", "sentencepiece", "wordpiece")]
    assert kinds == [TableVocabulary, TableVocabulary, OpaqueVocabulary]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "wordpiece", "opaque"])
@given(text=TEXTS, skip=st.booleans())
def test_deltas_concatenate_to_the_reference_decode(pairs, kind, text, skip):
    vocabulary, reference = pairs[kind]
    ids = reference.encode(text).ids
    assert "".join(deltas(vocabulary, ids, skip)) == reference.decode(ids, skip)


@pytest.mark.parametrize("kind", ["byte_level", "wordpiece", "opaque"])
@given(ids=st.lists(st.integers(0, 500), max_size=30), skip=st.booleans())
def test_so_do_those_of_any_ids_even_past_the_vocabulary(pairs, kind, ids, skip):
    vocabulary, reference = pairs[kind]
    assert "".join(deltas(vocabulary, ids, skip)) == reference.decode(ids, skip)


# Field case 12
@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "opaque"])
def test_characters_split_across_tokens_arrive_whole_and_an_unfinished_one_is_flushed_once(pairs, kind):
    vocabulary, reference = pairs[kind]
    ids = reference.encode("값🧪鱻", add_special_tokens=False).ids
    assert len(ids) >= 10
    assert list(filter(None, deltas(vocabulary, ids))) == ["값", "🧪", "鱻"]
    *streamed, flushed = deltas(vocabulary, ids[:-1])
    assert ("".join(streamed), flushed) == ("값🧪", "\ufffd")


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "wordpiece", "opaque"])
def test_text_continues_after_a_prompt(pairs, kind):
    vocabulary, reference = pairs[kind]
    ids = reference.encode("Hello " * 12 + "brown", add_special_tokens=False).ids
    assert "".join(deltas(vocabulary, ids[-1:], after=ids[:-1])) == " brown"


def test_sentencepiece_drops_the_first_space_of_a_text_only(pairs):
    vocabulary, reference = pairs["sentencepiece"]
    hello = reference.token_to_id("▁Hello")
    assert "".join(deltas(vocabulary, [hello, hello], after=[BOS])) == "Hello Hello"
    assert vocabulary.piece(hello) == b" Hello"


def test_a_character_begun_in_the_prompt_is_completed(pairs):
    vocabulary, reference = pairs["byte_level"]
    ids = reference.encode("값").ids
    assert "".join(deltas(vocabulary, ids[1:], after=ids[:1])) == "값"


def test_a_piece_keeps_its_leading_space_without_a_table(pairs):
    vocabulary, reference = pairs["wordpiece"]
    assert vocabulary.piece(reference.token_to_id("world")) == b" world"
    assert vocabulary.piece(10**6) == b""
