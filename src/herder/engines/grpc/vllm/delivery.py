"""Gets a job's media to one worker."""

import asyncio
from collections import deque

from herder.core.job import Job
from herder.core.media import Dtype
from herder.engines.base import TensorOptions
from herder.engines.grpc.delivery import TensorDelivery
from herder.engines.grpc.joining import tensors_of
from herder.engines.grpc.service import Reader, Send
from herder.engines.grpc.vllm.generate import generate_request
from herder.engines.grpc.vllm.handoff import needs_pixels
from herder.engines.grpc.vllm.media import batches, encode_batches
from herder.wire.shipment import Payload
from herder.wire.tensors import Buffer


class MediaDelivery(TensorDelivery):
    dtype: Dtype = "float32"

    async def deliver(
        self, job: Job, rank: int | None, options: TensorOptions, send: Send, read: Reader
    ) -> None:
        if job.links:
            return await send(deque([await asyncio.to_thread(generate_request, job, rank)]), read)
        grouped = batches(job.media, self.dtype if needs_pixels(job) else None)

        def compose(payloads: list[Payload]) -> list[Buffer]:
            return [generate_request(job, rank), *encode_batches(grouped, payloads)]

        return await self.send(tensors_of(grouped), compose, options, send, read)
