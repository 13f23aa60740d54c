"""A real reranker in real vLLM, behind Herder."""

import json

import pytest
from huggingface_hub import snapshot_download
from websockets.exceptions import InvalidStatus

from tests.interop import peers

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

QUERY = "What is the capital of France?"
DOCUMENTS = ["Whales are mammals.", "Paris is the capital of France.", "France borders Spain."]


@pytest.fixture
def reranker(tmp_path):
    files = ["*.json", "*.txt", "model.safetensors"]
    model = snapshot_download("cross-encoder/ms-marco-MiniLM-L6-v2", allow_patterns=files)
    with peers.vllm(tmp_path, model, "reranker", "http") as url:
        yield url


async def test_it_gives_what_vllm_gives_and_names_what_vllm_lacks(rig, reranker):
    client, direct = await rig.gateway(reranker, model_alias=("judge=reranker",)), await rig.client(reranker)
    asked = {"query": QUERY, "documents": DOCUMENTS}

    ranking = (await client.post("/v1/rerank", asked | {"model": "judge", "top_k": 2})).data
    classes = (await client.post("/v1/classify", {"model": "judge", "input": DOCUMENTS})).data

    own = (await direct.post("/v1/rerank", asked)).data
    assert [each["document"] for each in ranking["results"]] == DOCUMENTS[1:]
    scores = [each["relevance_score"] for each in own["results"][:2]]
    assert [each["score"] for each in ranking["results"]] == pytest.approx(scores, abs=1e-3)
    assert ranking["usage"]["prompt_tokens"] == own["usage"]["prompt_tokens"]
    assert [(each["index"], each["num_classes"]) for each in classes["data"]] == [(0, 1), (1, 1), (2, 1)]
    assert f'worker_addr="{reranker}"' in (await client.get("/engine_metrics")).raw
    assert "has no /start_profile" in (await client.post("/start_profile")).data["failed"][0]["error"]
    with pytest.raises(InvalidStatus) as refused:
        await client.openai.realtime.connect(model="judge").enter()
    assert "do not serve /v1/realtime" in json.loads(refused.value.response.body)["error"]["message"]
