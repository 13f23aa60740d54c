"""A random model writes noise, so any structure in its output is the constraint's."""

import json
import re

import grpc
import pytest

from tests.worker.client import failure, start
from tests.worker.models import EOS, TOOL

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {
        "breed": {"enum": ["merino", "rømney 🐑"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["breed", "age"],
    "additionalProperties": False,
}
FREE = {"temperature": 1, "max_tokens": 400, "seed": 0}


def assert_sheep(text):
    sheep = json.loads(text)
    assert sheep.pop("breed") in SCHEMA["properties"]["breed"]["enum"]
    assert sheep.pop("age") in range(10)
    assert not sheep


async def finished_texts(worker, **options):
    replies = [reply.complete for reply in await worker.replies("go", n=4, **FREE | options)]
    assert {reply.finish_reason for reply in replies} == {"stop"}
    return [worker.served.tokenizer.decode(list(reply.output_ids)) for reply in replies]


async def test_json_schema(worker):
    for text in await finished_texts(worker, json_schema=json.dumps(SCHEMA)):
        assert_sheep(text)


async def test_json_object(worker):
    closing = {worker.served.tokenizer.token_to_id(mark): 5 for mark in '"}]'}
    for text in await finished_texts(worker, json_object=True, logit_bias=closing):
        assert isinstance(json.loads(text), dict)
    assert await worker.tokens("go", json_object=False) == await worker.tokens("go")


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[a-c]{3}-\d{2}/é"}, r"[a-c]{3}-\d{2}/é"),
        ({"choice": {"choices": ['a"b', "🐑\x7f", "x\ny", "(.*)\\"]}}, r'a"b|🐑\x7f|x\ny|\(\.\*\)\\'),
        ({"grammar": 'start: "(" N "," N ")"\nN: /[0-9]/'}, r"\(\d,\d\)"),
        ({"grammar": 'root ::= "(" n "," n ")"\nn ::= [0-9]'}, r"\(\d,\d\)"),
        ({"grammar": '\ufeff\r\nroot ::= "(" n ")"\r\n\r\nn ::= [0-9]\r\n'}, r"\(\d\)"),
        ({"grammar": 'root ::= "start" start\nstart ::= [0-9]'}, r"start\d"),
        ({"regex": "ab", "min_tokens": 9}, "ab"),
        ({"regex": "a+", "min_tokens": 9, "logit_bias": {EOS: 100}}, "a{9}"),
    ],
)
async def test_patterns_and_grammars(worker, constraint, pattern):
    for text in await finished_texts(worker, **constraint):
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"<\|tool\|>[a-c]<\|endoftext\|>"}, r"<\|tool\|>[a-c]<\|endoftext\|>"),
        ({"grammar": 'root ::= "<|tool|>" [a-c]'}, r"<\|tool\|>[a-c]"),
        ({"grammar": 'start: <|tool|> "<|tool|>"'}, r"<\|tool\|>"),
        ({"choice": {"choices": ["a<|tool|>b"]}}, r"a<\|tool\|>b"),
        ({"json_schema": '{"const": "<|tool|>"}'}, r'"<\|tool\|>"'),
    ],
)
async def test_the_text_of_an_added_token_is_spelled_with_ordinary_ones(worker, constraint, pattern):
    for text in await finished_texts(worker, **constraint):
        assert re.fullmatch(pattern, text)


async def test_forced_text_is_split_as_the_tokenizer_splits_it(worker):
    expected = worker.served.tokenizer.encode("in the thin").ids
    assert await worker.tokens("go", regex="in the thin") == [*expected, EOS]


@pytest.mark.parametrize("trigger", ["<|tool|>", "@"])
async def test_a_structural_tag_binds_what_follows_its_trigger(worker, trigger):
    tokenizer = worker.served.tokenizer
    tag = {"triggers": [trigger], "structures": [{"begin": f"{trigger}add ", "schema": SCHEMA, "end": ";"}]}
    bias = {TOOL: -100, tokenizer.token_to_id(trigger): 100}
    ids = await worker.tokens("go", structural_tag=json.dumps(tag), logit_bias=bias, **FREE)
    call = tokenizer.decode(ids, skip_special_tokens=False).partition(";")[0]
    assert call.startswith(f"{trigger}add ")
    assert_sheep(call.removeprefix(f"{trigger}add "))


async def test_the_free_text_of_a_structural_tag_may_hold_added_tokens(worker):
    tag = {"triggers": ["@"], "structures": [{"begin": "@add ", "schema": SCHEMA, "end": ";"}]}
    ids = await worker.tokens("go", structural_tag=json.dumps(tag), logit_bias={TOOL: 100}, max_tokens=3)
    assert list(ids) == [TOOL] * 3


async def test_a_grammar_survives_preemption(tiny):
    async with start(tiny, num_gpu_blocks_override=4) as worker:
        for text in await finished_texts(worker, regex="[a-f]{20}-[0-9]{20}"):
            assert re.fullmatch("[a-f]{20}-[0-9]{20}", text)
        assert worker.engine.scheduler.preemptions


async def test_the_longest_chains_of_references_do_not_overflow_the_stack(worker):
    links = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(25_000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {str(len(links)): {"type": "null"}}}
    assert await worker.text("go", json_schema=json.dumps(schema)) == "null"
    rules = [f"R{link}:{'(' * 25}R{link + 1}{')' * 25}\n" for link in range(2300)]
    assert await worker.text("go", grammar=f'start: R0\n{"".join(rules[:2000])}R2000: "a"') == "a"
    too_long = await failure(worker.text("go", grammar=f'start: R0\n{"".join(rules)}R2300: "a"'))
    assert "characters long" in too_long.details()


async def test_cut_off_output_is_not_reported_as_finished(worker):
    assert (await worker.complete("go", json_schema=json.dumps(SCHEMA))).finish_reason == "length"


@pytest.mark.parametrize(
    "constraint",
    [{"regex": "(yes|no)"}, {"choice": {"choices": ["yes", "no"]}}, {"json_schema": json.dumps(SCHEMA)}],
)
async def test_a_grammars_end_stops_the_sequence_despite_ignore_eos(worker, constraint):
    assert await finished_texts(worker, ignore_eos=True, **constraint) == await finished_texts(
        worker, **constraint
    )


async def test_a_grammar_still_holds_after_an_ignored_end_token(worker):
    options = {"logit_bias": {EOS: 50}, "presence_penalty": 2, "repetition_penalty": 1000}
    reply = await worker.complete("go", regex="[a-z]+", ignore_eos=True, **options)
    assert (reply.output_ids[1], reply.finish_reason) == (EOS, "length")
    assert re.fullmatch("[a-z]{2,}", worker.served.tokenizer.decode(list(reply.output_ids)))


async def test_a_grammar_that_gets_stuck_fails_only_its_own_request(worker):
    stuck = 'start: "a" endless\nendless: endless "b"'
    failed, fine = await worker.together(
        failure(worker.tokens("go", grammar=stuck)), worker.tokens("go", ignore_eos=True)
    )
    assert (failed.code(), len(fine)) == (grpc.StatusCode.FAILED_PRECONDITION, 12)
    assert worker.engine.pool.used == 0


async def test_smollm2_follows_a_schema(smollm):
    async with start(smollm) as worker:
        assert_sheep(await worker.text("A sheep, as JSON: ", json_schema=json.dumps(SCHEMA), max_tokens=60))
