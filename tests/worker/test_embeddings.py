import asyncio
import json
import shutil

import grpc
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import SetupError
from herder.wire.herder_service import GET_CAPABILITIES, WorkerCapabilities
from herder.worker.checkpoint import DESCRIPTION_PATTERNS
from herder.worker.model.encoder import Pooling
from tests.worker.client import failure, load, start, until
from tests.worker.models import Reference, change, random_prompt, write_model


def embed(worker, ids, request_id=""):
    return worker.stub.Embed(
        pb.EmbedRequest(request_id=request_id, tokenized={"input_ids": ids}), timeout=200
    )


def write_modules(folder, pooling, *more):
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": kind}
        for kind in ("Transformer", "Pooling", *more)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "Pooling").mkdir()
    (folder / "Pooling" / "config.json").write_text(json.dumps(pooling))
    return folder


@pytest.mark.slow
async def test_minilm_equals_a_direct_calculation_in_a_padded_batch(minilm):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(minilm), AutoTokenizer.from_pretrained(minilm)
    texts = ["A dog herds the sheep.", "The flock is driven by a collie over the hills.", "Rates rose.", ""]
    inputs = [tokenizer.encode(text) for text in texts]
    async with start(minilm) as worker:
        replies = await worker.together(*(embed(worker, ids) for ids in inputs))
        for ids, reply in zip(inputs, replies, strict=True):
            mean = model(torch.tensor([ids])).last_hidden_state[0].mean(0)
            assert reply.embedding == pytest.approx((mean / mean.norm()).tolist(), abs=1e-5)
            assert (reply.prompt_tokens, reply.embedding_dim) == (len(ids), 384)

        capabilities = WorkerCapabilities.decode(await worker.channel.unary_unary(GET_CAPABILITIES)(b""))
        assert (capabilities.embeds, capabilities.generates) == (True, False)
        info = await worker.stub.GetModelInfo(pb.GetModelInfoRequest())
        assert (info.is_generation, info.max_context_length) == (False, 256)
        for call, cause in [
            (embed(worker, [5] * 257), "257 tokens"),
            (embed(worker, []), "empty"),
            (embed(worker, [10**6]), "vocabulary"),
            (worker.tokens("a"), "embedding model"),
        ]:
            error = await failure(call)
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert cause in error.details()


@pytest.mark.slow
async def test_a_decoder_embeds_by_its_last_token_while_others_are_aborted(tmp_path):
    write_modules(write_model(tmp_path, "qwen3"), {"pooling_mode_lasttoken": True})
    decoder, inputs = Reference(tmp_path).model.model, [random_prompt(length) for length in (3, 9, 30)]
    async with start(tmp_path) as worker:
        async with worker.held():
            aborted, cancelled = embed(worker, [5], "a"), embed(worker, [6])
            kept = asyncio.gather(*(embed(worker, ids) for ids in inputs))
            await until(lambda: worker.engine.load().num_total_reqs == 5)
            cancelled.cancel()
            await worker.stub.Abort(pb.AbortRequest(request_ids=["a"]))
            assert (await failure(aborted)).code() == grpc.StatusCode.ABORTED
            await until(lambda: worker.engine.load().num_total_reqs == 3)
        for ids, reply in zip(inputs, await kept, strict=True):
            expected = decoder(torch.tensor([ids])).last_hidden_state[0, -1]
            assert reply.embedding == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("config", "more", "vector"),
    [
        ({"pooling_mode_cls_token": True}, ["Normalize"], [0.6, 0.8]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, [], [6, 4, 4.5, 1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, [], [9 / 2**0.5, 2 / 2**0.5]),
        ({"pooling_mode": "weightedmean"}, [], [5, 0]),
    ],
)
def test_pooling_follows_the_modules(tmp_path, config, more, vector):
    pooling = Pooling.read(write_modules(tmp_path, config, *more))
    assert pooling.apply(torch.tensor([[3.0, 4.0], [6.0, -2.0]])).tolist() == pytest.approx(vector, abs=1e-6)


@pytest.mark.parametrize(
    ("config", "more", "name"),
    [({"pooling_mode": "mean"}, ["Dense"], "Dense"), ({"pooling_mode": "sum"}, [], "sum")],
)
def test_other_modules_are_refused_by_name(tmp_path, config, more, name):
    with pytest.raises(SetupError, match=name):
        Pooling.read(write_modules(tmp_path, config, *more))


@pytest.fixture
def embedder(tiny, tmp_path):
    return write_modules(shutil.copytree(tiny, tmp_path / "model"), {"pooling_mode": "mean"}, "Normalize")


@pytest.mark.slow
def test_a_config_that_gives_no_model_is_refused(embedder):
    change(embedder / "config.json", hidden_act="swiglu")
    with pytest.raises(SetupError, match="swiglu"):
        load(embedder)


@pytest.mark.slow
async def test_truncate_dim_cuts_the_normalized_vector(embedder):
    async with start(embedder) as worker:
        whole = (await embed(worker, [5, 6])).embedding
    change(embedder / "config_sentence_transformers.json", truncate_dim=8)
    async with start(embedder) as worker:
        cut = await embed(worker, [5, 6])
    assert (cut.embedding_dim, cut.embedding) == (8, pytest.approx(whole[:8]))


@pytest.mark.slow
@pytest.mark.parametrize("file", ["sentence_bert_config.json", "sentence_xlm-roberta_config.json"])
def test_the_longest_input_is_max_seq_length_or_else_the_tokenizers(embedder, file):
    assert load(embedder).context_length == 512
    change(embedder / "tokenizer_config.json", model_max_length=128)
    assert load(embedder).context_length == 128
    change(embedder / file, max_seq_length=200)
    assert load(embedder).context_length == 200


@pytest.mark.slow
def test_do_lower_case_is_refused_unless_the_tokenizer_does_it(embedder):
    change(embedder / "sentence_bert_config.json", do_lower_case=True)
    with pytest.raises(SetupError, match="do_lower_case"):
        load(embedder)
    change(embedder / "tokenizer.json", normalizer={"type": "Lowercase"})
    load(embedder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "fields", "warning"),
    [
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "'query: '"),
        ("Pooling/config.json", {"include_prompt": False}, "include_prompt"),
    ],
)
def test_prompt_settings_get_a_warning(embedder, caplog, file, fields, warning):
    change(embedder / "config_sentence_transformers.json", prompts={"query": "query: ", "document": None})
    load(embedder)
    assert warning not in caplog.text
    change(embedder / file, **fields)
    load(embedder)
    assert warning in caplog.text


def test_the_settings_of_a_hub_model_are_downloaded():
    names = ["config_sentence_transformers.json", "sentence_bert_config.json", "sentence_albert_config.json"]
    assert list(filter_repo_objects(names, allow_patterns=list(DESCRIPTION_PATTERNS))) == names
