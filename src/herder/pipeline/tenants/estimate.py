"""What a prompt is charged until, or unless, a worker counts its tokens."""

import msgspec

from herder.core.request import MediaRef, Request, ToolCall

BYTES_PER_TOKEN = 4
FRAME_TOKENS = 16
"""For what a template writes around each message."""


def estimate_tokens(prompt: Request | int) -> int:
    """`prompt` is the request, or the bytes of its text."""
    if isinstance(prompt, int):
        return prompt // BYTES_PER_TOKEN
    texts = [each for each in prompt.prompts if isinstance(each, str)]
    texts += (
        part.arguments if isinstance(part, ToolCall) else part.text
        for message in prompt.messages
        for part in message.parts
        if not isinstance(part, MediaRef)
    )
    size = sum(len(text if text.isascii() else text.encode(errors="replace")) for text in texts)
    size += sum(len(msgspec.json.encode(tool.definition)) for tool in prompt.tools)
    ids = sum(len(each) for each in prompt.prompts if not isinstance(each, str))
    return ids + size // BYTES_PER_TOKEN + FRAME_TOKENS * (len(prompt.messages) + len(prompt.prompts))
