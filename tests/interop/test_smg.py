"""Real SMG in front of the built-in engine."""

import pytest

from tests.interop import peers, scenarios

pytestmark = pytest.mark.interop


async def test_smg_serves_through_the_built_in_engine(rig, start, tmp_path, smollm):
    worker = start("worker", smollm, "--port", 0, "--served-model-name", scenarios.MODEL)

    with peers.smg(
        tmp_path, "--worker-urls", worker.expect(r"grpc://[\d.:]+")[0], "--model-path", smollm
    ) as url:
        client = await rig.client(url)
        for name in "chat", "streamed_chat", "stop_string", "json_schema", "cached_tokens":
            await getattr(scenarios, name)(client)
        choice = (await client.openai.chat.completions.create(**scenarios.GREEDY)).choices[0]

    assert (choice.message.content, choice.finish_reason) == (scenarios.ANSWER, "stop")
