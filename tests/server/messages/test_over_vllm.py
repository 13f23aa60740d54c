"""Translated requests to real vLLM over HTTP."""

import anthropic
import pytest

from tests.interop import peers
from tests.interop.scenarios import ANSWER, MODEL, PROMPT_TOKENS, QUESTION
from tests.server.messages.agent import READ, create, sdk

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

ASKED = {"model": MODEL, "messages": QUESTION, "extra_body": {"temperature": 0}}


async def test_messages_and_responses_over_chat(rig, tmp_path, smollm):
    flags = ["--max-model-len", "512", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with peers.vllm(tmp_path, smollm, MODEL, "http", *flags) as url:
        client = await rig.gateway(url)
        claude = sdk(rig, client)

        for stream in (False, True):
            message = await create(claude, stream, **ASKED, max_tokens=7)
            assert (message.content[0].text, message.usage.input_tokens) == (ANSWER, PROMPT_TOKENS)
        assert (
            await claude.messages.count_tokens(model=MODEL, messages=QUESTION)
        ).input_tokens == PROMPT_TOKENS

        start, stop = ANSWER.split()[:2]
        for limit in (500, 32000):
            message = await create(claude, True, **ASKED, max_tokens=limit, stop_sequences=[stop])
            assert (message.content[0].text.strip(), message.stop_sequence) == (start, stop)

        prefill = [*QUESTION, {"role": "assistant", "content": start}]
        message = await create(claude, False, **ASKED | {"messages": prefill}, max_tokens=3)
        assert ANSWER.startswith(start + message.content[0].text)

        schema = {"type": "object", "properties": {"path": {"enum": ["a.py"]}}, "required": ["path"]}
        tools = [READ | {"input_schema": schema | {"additionalProperties": False}, "strict": True}]
        forced = {
            "tools": tools,
            "tool_choice": {"type": "tool", "name": "read"},
            "thinking": {"type": "adaptive"},
        }
        message = await create(claude, True, **ASKED, **forced, max_tokens=100)
        assert (message.content[-1].input, message.stop_reason) == ({"path": "a.py"}, "tool_use")

        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 512 maximum"):
            await create(claude, False, model=MODEL, messages=[{"role": "user", "content": "word " * 600}])

        fields = {
            "model": MODEL,
            "input": QUESTION,
            "temperature": 0,
            "max_output_tokens": 16,
            "store": False,
        }
        assert (await client.openai.responses.create(**fields)).output_text.startswith(ANSWER)
