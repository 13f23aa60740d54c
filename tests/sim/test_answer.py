import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.core.errors import SetupError
from herder.core.prompt import pack_ids
from herder.sim.answer import NATURAL_LENGTH, Limits, answer, expected_text
from herder.sim.script import Reply, Turns
from herder.sim.tokenizer import load_tokenizer
from herder.sim.vocabulary import WORDS, random_text

CONTEXT = 1000


def say(prompt, reply=None, **limits):
    return answer(load_tokenizer(), pack_ids(prompt), Limits(**limits), CONTEXT - len(prompt), reply)


def test_each_word_is_one_token_and_any_text_survives():
    tokenizer = load_tokenizer()
    assert len(tokenizer.encode(" ".join(WORDS))) == len(tokenizer.encode("\n".join(WORDS))) // 2 + 1 == 4096
    assert len(tokenizer.encode(random_text(321))) == 321
    assert tokenizer.decode(tokenizer.encode("값🧪\t<|im_end|> x")) == "값🧪\t<|im_end|> x"


@given(
    st.lists(st.integers(0, 8000), min_size=1, max_size=40),
    st.integers(0, 16),
    st.booleans(),
    st.integers(0, 9),
)
def test_a_resumed_answer_continues_identically(prompt, cut, open_ended, seed):
    limit = CONTEXT - len(prompt) if open_ended else 30
    whole = say(prompt, max_tokens=limit, seed=seed)
    rest = say(prompt + whole.ids[:cut], max_tokens=limit - cut, seed=seed)
    assert (whole.ids[:cut] + rest.ids, rest.finish_reason) == (whole.ids, whole.finish_reason)


def test_the_answer_depends_on_every_token_and_on_the_seed():
    prompt = list(range(100))
    variants = [prompt, prompt[1:], prompt[:-1], [*prompt, 99], [1, 0, *prompt[2:]]]
    texts = [expected_text(each, 8) for each in variants] + [expected_text(prompt, 8, seed=1)]
    assert len(set(texts)) == len(texts)


def test_only_an_answer_with_no_limit_ends_by_itself():
    natural = say([1])
    assert (len(natural.ids), natural.ids[-1]) == (NATURAL_LENGTH + 1, load_tokenizer().eos)
    assert (natural.text, natural.finish_reason) == (expected_text([1]), "stop")
    assert len(say([1], min_tokens=40).ids) == 41
    assert len(say([1], ignore_eos=True).ids) == CONTEXT - 1
    assert (len(say([1], max_tokens=100).ids), say([1], max_tokens=100).finish_reason) == (100, "length")


def test_a_stop_id_is_kept_but_has_no_text():
    ids = say([1]).ids
    stopped = say([1], stop_ids=[ids[2]])
    assert (stopped.ids, stopped.text, stopped.matched_stop) == (ids[:3], expected_text([1], 2), ids[2])
    assert say([1], stop_ids=[ids[2]], min_tokens=3).ids == ids


def test_the_earliest_stop_string_cuts_the_text_across_steps():
    stopped = say([1], Reply(["a", "b;", "c|d", "e"]), stop=["|", ";c"])
    assert ([step.text for step in stopped.steps], stopped.matched_stop) == (["a", "b", ""], ";c")
    assert load_tokenizer().decode(stopped.ids) == "ab;c|d"


def test_a_script_is_cut_at_the_limit_and_keeps_its_finish_reason():
    cut = say([1], Reply(["12", "345"]), max_tokens=3)
    assert (cut.text, cut.finish_reason) == ("123", "length")
    assert say([1], Reply("1", "length")).ids == list(load_tokenizer().encode("1"))
    assert [step.text for step in say([1], Reply("é")).steps] == ["", "é", ""]


def test_turns():
    turns = Turns()
    for item, times in (("a", 2), ("never", 0), ("b", None)):
        turns.add(item, times)
    assert [turns.take() for _ in range(4)] == ["a", "a", "b", "b"]
    turns.add("c", 1)
    assert [turns.take(), turns.take()] == ["c", None]


def test_a_folder_with_no_tokenizer_is_named(tmp_path):
    with pytest.raises(SetupError, match=str(tmp_path)):
        load_tokenizer(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("real", [False, True])
def test_chat_prompts_equal_those_of_transformers(real, smollm):
    from transformers import AutoTokenizer

    tokenizer = load_tokenizer(smollm if real else None)
    messages = [{"role": "user", "content": "Héllo " + random_text(5)}]
    reference = AutoTokenizer.from_pretrained(tokenizer.folder)
    ids = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert list(tokenizer.encode_chat(messages)) == ids
    assert len(reference.encode(expected_text(messages, 50, tokenizer=tokenizer))) == 50
