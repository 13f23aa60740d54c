"""Tensors reach real vLLM by each transport."""

import tomllib
from pathlib import Path

import pytest

import herder
from tests.interop import peers
from tests.interop.qwen_media import Conversation
from tests.worker.vision_models import VisionReference, write_qwen3_vl

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

MODEL = "tiny-qwen3-vl"
PATHS = {"inline": "inline", "shm": "shm", "rdma": "remote"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, smollm):
    return write_qwen3_vl(tmp_path_factory.mktemp("checkpoint"), smollm)


@pytest.fixture(scope="module")
def reference(checkpoint):
    return VisionReference(checkpoint)


def install_plugin(site):
    """As `pip install --no-deps herder` would, but beside vLLM's environment and not into it."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (site / "herder").symlink_to(Path(herder.__file__).parent)
    (info := site / "herder-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: herder\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n{name} = {target}\n"
            for group, entries in project["entry-points"].items()
            for name, target in entries.items()
        )
    )


@pytest.fixture(scope="module")
def vllm(tmp_path_factory, checkpoint, nixl_on_loopback):
    folder, site = tmp_path_factory.mktemp("vllm"), tmp_path_factory.mktemp("site")
    install_plugin(site)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site))
        patch.setenv("SMG_MM_TENSOR_TRANSPORT", "rdma")
        with peers.vllm(folder, checkpoint, MODEL, "grpc", *peers.MEDIA_FLAGS) as url:
            yield url


@pytest.mark.parametrize("media", ["image", "video", "image video image"])
@pytest.mark.parametrize("mode", PATHS)
async def test_the_greedy_tokens_are_those_of_transformers(rig, vllm, checkpoint, reference, mode, media):
    # Each case has media of its own, or vLLM's caches would answer without a look at the tensors.
    conversation = Conversation(checkpoint, media, salt=mode)
    client = await rig.gateway(
        vllm,
        multimodal_tensor_transport=mode,
        rdma_listen_ip="127.0.0.1",
        rdma_listen_port=0,
        disable_retries=True,
    )

    await conversation.check(client, reference)

    pixels = sum(each.size for name, each in conversation.tensors.items() if "pixel" in name)
    assert await client.metric("smg_mm_tensor_bytes_total", path=PATHS[mode], runtime="vllm") >= pixels
    assert await client.metric("herder_mm_tensor_fallbacks_total") == 0
    assert (await client.workers())[0]["labels"]["supports_rdma_pull"] == "true"
