"""Keeps long CPU work off the event loop."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from herder.core.request import MediaRef, Request, Text, ToolCall

T = TypeVar("T")

INLINE_BYTES = 16_384
"""Tokenizing this much takes about 1.5 ms. Below it, the hop to a thread would be much of the cost."""
MESSAGE_BYTES = 64
TOOL_BYTES = 1024


class Offload:
    """Its queue is bounded by the requests that the gateway holds, and a cancelled one leaves it."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(min(4, os.cpu_count() or 1), "herder-cpu")

    async def run(self, size: int, work: Callable[[], T]) -> T:
        if size <= INLINE_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def prompt_bytes(request: Request, urls: bool = True) -> int:
    """Roughly how much text the request's prompts hold. Media URLs are hashed, but not rendered."""
    size = sum(map(len, request.prompts)) + MESSAGE_BYTES * (len(request.messages) + len(request.prompts))
    for message in request.messages:
        for part in message.parts:
            if isinstance(part, Text):
                size += len(part.text)
            elif isinstance(part, ToolCall):
                size += len(part.arguments)
            elif not isinstance(part, MediaRef):
                size += len(part.text)
            elif urls:
                size += len(part.url)
    return size + TOOL_BYTES * len(request.tools)
