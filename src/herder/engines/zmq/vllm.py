"""vLLM's EngineCore."""

import asyncio
import logging
import re
from collections.abc import Mapping
from typing import cast

from herder.core.capabilities import Capabilities
from herder.core.errors import Fault, WorkerError
from herder.core.job import Job
from herder.core.media import Dtype, MediaSupport
from herder.engines.handoffs import VLLM_HANDOFF
from herder.engines.sampling import CONSTRAINTS
from herder.engines.server_args import ServerArgs
from herder.engines.zmq import vllm_outputs, vllm_requests
from herder.engines.zmq.dialect import Findings, ZmqDialect
from herder.engines.zmq.link import Link
from herder.engines.zmq.peer import Peer, Ready
from herder.wire.tensors import Buffer

log = logging.getLogger(__name__)

NORMALIZES = "FusedMMInputNorm"
LEFT_OUT = "StageMissingLayer"
"""Stands in for the vision tower of a model that was started for text alone."""
VOCABULARY = re.compile(r"ParallelLMHead\(.*?org_vocab_size=(\d+)")


class VllmDialect(ZmqDialect):
    runtime = "vllm"

    async def examine(self, link: Link, peer: Peer, labels: Mapping[str, str]) -> Findings:
        """The handshake does not say whether the model normalizes pixels itself. Its list of layers does."""
        tasks, layers = await asyncio.gather(
            _ask(link, peer, "get_supported_tasks"),
            _ask(link, peer, "collective_rpc", "get_model_inspection"),
        )
        layers, args = str(layers or ""), ServerArgs(labels)
        raw_pixels = args.flag("mm_device_do_normalize", unsaid=NORMALIZES in layers)
        dtype = peer.ready.dtype.removeprefix("torch.")
        media = MediaSupport(
            # Whether the model sees at all, the checkpoint's files tell.
            modalities=frozenset({"image", "video"}),
            item_limits=args.item_limits,
            encoder_budget=int(budget) if (budget := args.text("mm_encoder_budget")).isdecimal() else None,
            dtype="uint8" if raw_pixels else cast(Dtype, dtype if dtype.endswith("float16") else "float32"),
        )
        capabilities = Capabilities(
            generates=not isinstance(tasks, list) or "generate" in tasks,
            constraints=CONSTRAINTS,
            prompt_logprobs=True,
            media=MediaSupport() if LEFT_OUT in layers else media,
            handoff=VLLM_HANDOFF,
        )
        vocabulary = VOCABULARY.search(layers)
        return Findings(capabilities, int(vocabulary[1]) if vocabulary else None)

    def request(self, job: Job, ready: Ready, can: Capabilities) -> list[Buffer]:
        return vllm_requests.add(job, ready, can.media.dtype)

    def read_outputs(self, link: Link, frames: list[bytes]) -> None:
        vllm_outputs.read(link, frames)

    async def flush(self, link: Link, peer: Peer) -> bool:
        return bool(await link.call(peer, "reset_prefix_cache", False, False))


async def _ask(link: Link, peer: Peer, method: str, *arguments: object) -> object:
    """None from a version that lacks the method."""
    try:
        return await link.call(peer, method, *arguments)
    except WorkerError as error:
        if error.fault is not Fault.WORKER:
            raise
        log.warning("An engine on %s: %s", link.handshake_address, error)
        return None
