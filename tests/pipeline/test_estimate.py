import pytest

from herder.core.request import Tool
from herder.pipeline.tenants.estimate import estimate_tokens
from tests.formats.models import chat, completion, say


@pytest.mark.parametrize(
    ("request_", "tokens"),
    [
        (chat(say("user", "word" * 1000)), 1000),
        (chat(say("user", "中文" * 2000)), 3000),
        (completion([7] * 4000), 4000),
        (chat(say("user", ""), tools=[Tool({"name": "a", "description": "word" * 10_000})]), 10_000),
    ],
)
def test_a_prompt_is_charged_by_its_bytes_its_ids_and_its_tools(request_, tokens):
    assert tokens <= estimate_tokens(request_) < tokens + 32
