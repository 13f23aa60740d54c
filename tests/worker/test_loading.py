import io
import json
import re
import shutil
import zipfile

import pytest
from huggingface_hub import errors
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import SetupError
from herder.wire.herder_service import GET_CAPABILITIES, WorkerCapabilities
from herder.worker import checkpoint
from tests.worker.client import load, start
from tests.worker.models import EOS, VOCAB_SIZE, change, random_prompt

pytestmark = pytest.mark.slow

MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 64}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "sliding_window": 64}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def refusal(model, **settings):
    with pytest.raises(SetupError) as caught:
        load(model, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE type dynamic"),
        (MISTRAL, "--max-model-len 64"),
        (QWEN2 | {"use_sliding_window": True, "max_window_layers": 1}, "Sliding-window"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"intermediate_size": 32}, "model.layers.0.mlp"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(folder, fields, cause):
    change(folder / "config.json", **fields)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("file", "fields", "cause"),
    [
        ("config.json", {"pad_token_id": VOCAB_SIZE}, "config.json.*Padding_idx"),
        ("config.json", {"hidden_act": "swiglu"}, "config.json.*swiglu"),
        ("config.json", {"model_type": "gemma", "architectures": None}, "GemmaForCausalLM is not supported"),
        ("generation_config.json", {"eos_token_id": "0"}, "generation_config.json.*eos_token_id"),
        ("generation_config.json", {"temperature": "0.6"}, "generation_config.json.*temperature"),
    ],
)
def test_a_bad_value_is_refused_in_one_line(folder, file, fields, cause):
    change(folder / file, **fields)
    assert re.search(cause, refusal(folder))


async def test_a_config_without_architectures_goes_by_its_model_type(folder, reference, idefics, tmp_path):
    seeing = shutil.copytree(idefics.folder, tmp_path / "seeing")
    for each in (folder, seeing):
        change(each / "config.json", architectures=None)
    assert load(seeing).vision
    async with start(folder) as worker:
        assert await worker.tokens(random_prompt(9)) == reference.greedy(random_prompt(9), 12)


def test_a_sliding_window_that_is_never_reached_is_fine(folder):
    change(folder / "config.json", **MISTRAL)
    assert load(folder, max_model_len=64).context_length == 64


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    assert "Cannot load the" in refusal(folder)
    (folder / name).unlink()
    assert f"has no {name}" in refusal(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_model_len": 513}, "the model's 512"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 2}, "holds 32 tokens"),
        ({"kv_cache_memory_bytes": 1}, "holds 0 tokens"),
        ({"device": "cuda:99"}, "cuda:99 is not there"),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_impossible_settings_are_refused(tiny, settings, cause):
    assert cause in refusal(tiny, **settings)


def test_a_mistyped_folder_is_not_looked_up(tmp_path):
    assert "neither a folder nor a model id" in refusal(tmp_path / "missing")


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (errors.GatedRepoError, "accept its terms"),
        (errors.RepositoryNotFoundError, "a private one needs HF_TOKEN"),
        (errors.RevisionNotFoundError, "has no revision"),
        (ConnectionError, "cannot be downloaded"),
    ],
)
def test_a_failed_download_gives_one_line(monkeypatch, error, advice):
    def download(*arguments, **options):
        raise error.__new__(error)

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    assert advice in refusal("owner/name")


async def test_a_hub_model_downloads_only_what_it_needs(folder, reference, tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    (folder / "model.safetensors").unlink()
    reference.model.save_pretrained(folder, max_shard_size="200KB")
    needed = {path.name for path in folder.iterdir()}
    assert len([name for name in needed if name.endswith(".safetensors")]) > 1
    for name in ("consolidated.safetensors", "pytorch_model.bin", "trainer_state.json"):
        (folder / name).touch()
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()

    def download(model, revision, **patterns):
        for name in filter_repo_objects([path.name for path in folder.iterdir()], **patterns):
            shutil.copy(folder / name, snapshot)
        return snapshot

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    async with start("owner/tiny") as worker:
        assert await worker.tokens(random_prompt(9)) == reference.greedy(random_prompt(9), 12)
        chunks = [chunk.data async for chunk in worker.stub.GetTokenizer(common.GetTokenizerRequest())]
    assert {path.name for path in snapshot.iterdir()} == needed
    bundle = zipfile.ZipFile(io.BytesIO(b"".join(chunks)))
    assert bundle.read("tokenizer.json") == (folder / "tokenizer.json").read_bytes()


async def test_the_worker_describes_its_model(folder):
    change(folder / "generation_config.json", eos_token_id=[7, 8], do_sample=True, temperature=0.6, top_k=20)
    async with start(folder, served_model_name="lamb", max_model_len=100, kv_block_size=8) as worker:
        model = await worker.stub.GetModelInfo(pb.GetModelInfoRequest())
        server = await worker.stub.GetServerInfo(pb.GetServerInfoRequest())
        capabilities = WorkerCapabilities.decode(await worker.channel.unary_unary(GET_CAPABILITIES)(b""))
        assert await worker.tokens("a", logit_bias={8: 100}) == [8]
    assert (model.served_model_name, model.tokenizer_path, model.is_generation) == ("lamb", str(folder), True)
    assert (model.max_context_length, model.vocab_size, model.eos_token_ids) == (100, VOCAB_SIZE, [EOS, 7, 8])
    assert json.loads(model.default_sampling_params_json) == {"temperature": 0.6, "top_k": 20}
    assert (server.block_size, server.max_num_seqs, server.model_dtype) == (8, 64, "torch.float32")
    assert (capabilities.block_size, capabilities.cache_events, capabilities.embeds) == (8, True, False)
    assert {"json_schema", "regex", "grammar"} <= capabilities.constraints
