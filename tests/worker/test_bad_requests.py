import json

import grpc
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tests.worker.client import failure, request
from tests.worker.models import VOCAB_SIZE

pytestmark = pytest.mark.slow

NAN = float("nan")


def with_fields(**fields):
    return pb.GenerateRequest(text="a", **fields)


def tag(**fields):
    return json.dumps(
        {"triggers": ["<f"], "structures": [{"begin": "<f>", "schema": {}, "end": ""} | fields]}
    )


CASES = [
    (pb.GenerateRequest(), "prompt is empty"),
    (request([]), "prompt is empty"),
    (request(""), "prompt is empty"),
    (request([VOCAB_SIZE]), f"token id {VOCAB_SIZE}"),
    (request([5] * 512), "512 tokens"),
    (request([300] * 3_000_000), "3000000 tokens"),
    (request("a" * 5_000_000), "characters long"),
    (request("a", temperature=-1), "temperature"),
    (request("a", temperature=NAN), "temperature"),
    (request("a", temperature=float("inf")), "temperature"),
    (request("a", top_p=1.5), "top_p"),
    (request("a", min_p=-0.1), "min_p"),
    (request("a", frequency_penalty=3), "frequency_penalty"),
    (request("a", presence_penalty=NAN), "presence_penalty"),
    (request("a", repetition_penalty=-1), "repetition_penalty"),
    (request(list(range(200)), repetition_penalty=1e-45), "overflowed"),
    (request("a", max_tokens=0), "max_tokens"),
    (request("a", min_tokens=13), "min_tokens"),
    (request("a", min_tokens=1, stop_token_ids=range(VOCAB_SIZE)), "forbidden"),
    (request("a", n=2**32 - 1), "n is 4294967295"),
    (request("a", logprobs=21), "logprobs must be from 0 to 20"),
    (request("a", logprobs=-1), "logprobs"),
    (request("a", prompt_logprobs=-2), "prompt_logprobs"),
    (request("a", stop=[""]), "stop string"),
    (request("a", stop=["a"] * 2000), "2000 strings"),
    (request("a", stop_token_ids=[9999]), "stop_token_ids"),
    (request("a", logit_bias={-1: 1}), "logit_bias"),
    (request("a", logit_bias={1: NAN}), "logit_bias"),
    (request("a", truncate_prompt_tokens=0), "truncate_prompt_tokens"),
    (request("a", json_schema="{"), "Invalid json_schema"),
    (request("a", json_schema="[]"), "Invalid json_schema"),
    (request("a", json_schema="[" * 100_000), "Invalid json_schema"),
    (request("a", json_schema='{"type":"array","uniqueItems":true}'), "uniqueItems"),
    (request("a", json_schema='{"$ref":"#/nowhere"}'), "nowhere"),
    (request("a", json_schema=" " * 2**21), "characters long"),
    (request("a", regex="(" + "羊" * 50_000), "Invalid regex"),
    (request("a", grammar=""), "Invalid grammar"),
    (request("a", grammar="root ::= missing"), "missing"),
    (request("a", grammar="start: ("), "Invalid grammar"),
    (request("a", grammar="root ::= " + "(" * 100_000), "Invalid grammar"),
    (request("a", choice={"choices": []}), "no choices"),
    (request("a", structural_tag="{}"), "structures"),
    (request("a", structural_tag=tag(begin="other")), "none of the triggers"),
    (with_fields(mm_inputs={"mm_hashes": ["a"]}), "mm_inputs"),
    (with_fields(kv_transfer_params_json='{"do_remote_decode":true}'), "kv_transfer_params_json"),
    (with_fields(data_parallel_rank=1), "data_parallel_rank"),
]


async def test_bad_requests_name_their_cause_and_leave_the_worker_whole(worker):
    for message, cause in CASES:
        error = await failure(worker.stub.Generate(message).read())
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, (cause, error.details())
        assert cause in error.details()
    assert len(await worker.tokens("a", ignore_eos=True, top_k=2**32 - 1, temperature=1e30)) == 12
    assert worker.engine.pool.used == 0


async def test_a_generating_model_does_not_embed(worker):
    error = await failure(worker.stub.Embed(pb.EmbedRequest(tokenized={"input_ids": [5]})))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "not an embedding model" in error.details()
