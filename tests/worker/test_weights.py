"""Shards, stacked experts and FP8."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from herder.core.errors import SetupError
from herder.worker.checkpoint import Checkpoint
from herder.worker.model import fp8
from herder.worker.model.shards import Shards
from tests.worker.client import load, start
from tests.worker.models import MIXTURE, Reference, editing_weights, random_prompt, write_model

pytestmark = pytest.mark.slow

PROMPT = random_prompt(60)
TEXT = """Before the frost, the shepherd brings the flock down from the high pasture. The dogs work the
edges while she walks ahead with the oldest ewe, who knows the path better than anyone. By noon they reach
the river, where the water is low enough to cross, and the lambs that were born in spring see a bridge for
the first time. In the village the barns have been swept and the hay is stacked to the roof. It will have to
last until April. She counts the animals twice as they pass through the gate, and writes the number down."""


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **MIXTURE)


@pytest.fixture
def folder(mixture, tmp_path):
    return shutil.copytree(mixture, tmp_path / "model")


async def scores(model, prompt=PROMPT, **settings):
    async with start(model, **settings) as worker:
        reply = await worker.complete(prompt, max_tokens=1, prompt_logprobs=0)
    return [each.value for each in reply.input_logprobs.token_logprobs[1:]]


def is_projection(name):
    return name.endswith("proj.weight")


def stack_experts(folder):
    with editing_weights(folder) as weights:
        for layer in range(2):
            name = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack([weights.pop(f"{name}.{expert}.{part}_proj.weight") for expert in range(8)])
                for part in ("gate", "up", "down")
            )
            weights |= {f"{name}.gate_up_proj": torch.cat([gate, up], 1), f"{name}.down_proj": down}


def shard(folder, file_of):
    weights = load_file(folder / "model.safetensors")
    index = {name: file_of(name) + ".safetensors" for name in weights}
    for file in set(index.values()):
        save_file({name: each for name, each in weights.items() if index[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "model.safetensors").unlink()


def best_rounding(row):
    scales = [row.abs().max() / 448 * 2 ** (step / 4) for step in range(4)]
    return min(((row / scale).to(fp8.FP8).float() * scale for scale in scales), key=row.dist)


def test_every_fp8_value_widens_exactly():
    values = torch.arange(256, dtype=torch.uint8).view(fp8.FP8)
    finite = values[~values.float().isnan()][None]

    assert fp8.dequantize(finite, torch.tensor([[0.5]]), 1).equal(finite.float() * 0.5)


async def test_conversion_equals_rounding_each_channel_in_either_layout(mixture, folder, tmp_path):
    rounded = shutil.copytree(mixture, tmp_path / "rounded")
    with editing_weights(rounded) as weights:
        for name in filter(is_projection, weights):
            weights[name] = torch.stack([best_rounding(row) for row in weights[name]])
    expected = Reference(rounded).logprobs(PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
    stack_experts(folder)

    assert await scores(mixture, quantization="fp8") == pytest.approx(expected, abs=1e-3)
    assert await scores(folder, quantization="fp8") == pytest.approx(expected, abs=1e-3)
    assert await scores(folder) == pytest.approx(await scores(mixture), abs=1e-4)
    assert await scores(mixture) != pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("block", [None, [16, 32]])
async def test_a_checkpoint_that_is_already_fp8_loads(mixture, folder, tmp_path, block):
    widened = shutil.copytree(mixture, tmp_path / "widened")
    with editing_weights(folder) as narrow, editing_weights(widened) as wide:
        for name in filter(is_projection, wide):
            rows, columns = block or (1, wide[name].shape[1])
            blocks = wide[name].unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            values = (blocks / scale).to(fp8.FP8)
            narrow[name], wide[name] = (
                each.reshape(wide[name].shape) for each in (values, values.float() * scale)
            )
            narrow[name + ("_scale_inv" if block else "_scale")] = scale[:, 0, :, 0]
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    (folder / "config.json").write_text(json.dumps(config))

    assert await scores(folder) == pytest.approx(await scores(widened), abs=1e-3)


async def test_fp8_raises_smollm2_s_perplexity_by_under_3_percent(smollm):
    full, narrow = [await scores(smollm, TEXT, quantization=each) for each in (None, "fp8")]

    rise = math.exp((sum(full) - sum(narrow)) / len(full)) - 1
    print(f"Perplexity {math.exp(-sum(full) / len(full)):.2f}, and {rise:+.2%} with FP8")
    assert full != narrow
    assert rise < 0.03


async def test_only_the_shards_that_are_asked_for_are_opened(mixture, folder):
    shard(folder, lambda name: f"expert-{name.split('.')[5]}" if ".experts." in name else "rest")
    shards = Shards(Checkpoint.find(str(folder)))

    shards.find("model.layers.1.mlp.experts.3.up_proj.weight")

    assert shards.opened == {"expert-3.safetensors"}
    assert await scores(folder) == await scores(mixture)


def test_a_weight_in_two_shards_is_refused_by_name(folder):
    shard(folder, lambda name: "experts" if ".experts." in name else "rest")
    with editing_weights(folder, "experts.safetensors") as weights:
        weights["model.norm.weight"] = torch.ones(64)

    with pytest.raises(SetupError, match=r"has the weight model\.norm\.weight twice"):
        load(folder)
