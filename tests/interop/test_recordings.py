"""Replays what real vLLM 0.32 answered, so that CI needs no vLLM."""

import base64

import pytest

from herder.core.cache_events import BlocksStored
from herder.engines.grpc.kv_events import read_cache_batch
from herder.formats.load import load_format
from herder.settings.gateway import ModelSettings
from tests.interop.scenarios import SCENARIOS
from tests.interop.tape import Tape

pytestmark = pytest.mark.slow


async def test_every_scenario_holds_on_recorded_traffic(rig, protocol, smollm):
    tape = Tape(protocol)
    url = await rig.stack.enter_async_context(tape.serving())
    client = await rig.gateway(url, tokenizer_path=str(smollm), disable_retries=True)

    for scenario in SCENARIOS:
        await scenario(client)

    assert tape.unknown == []


def test_recorded_kv_events_hold_the_prompts_tokens(smollm):
    (stream, *_) = next(
        replies for (call, _), replies in Tape("grpc").replies.items() if call.endswith("KvEvents")
    )

    batches = [read_cache_batch(base64.b64decode(message)) for message in stream["messages"]]

    events = [event for batch in batches if batch for event in batch.events]
    first = next(event for event in events if isinstance(event, BlocksStored))
    text = load_format(str(smollm), ModelSettings()).tokenizer.decode(first.token_ids, False)
    assert (first.parent, first.block_size, len(first.token_ids)) == (None, 32, 32 * len(first.blocks))
    assert text.startswith("<|im_start|>system\nYou are a helpful AI assistant")
