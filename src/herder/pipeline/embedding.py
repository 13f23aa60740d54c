"""One input's embedding on the token lane."""

from collections.abc import Sequence
from typing import cast

from herder.core.capabilities import EngineInfo
from herder.core.errors import HerderError, Unsupported
from herder.core.events import Usage
from herder.core.prompt import Prompt
from herder.engines.base import TokenEngine
from herder.fleet.lease import Lease
from herder.formats.base import ModelFormat
from herder.pipeline.jobs import context_length, new_job_id, too_long
from herder.pipeline.run import Run
from herder.routing.query import Query


class Embedding:
    resuming = False

    def __init__(self, run: Run, format: ModelFormat, prompt: Prompt, query: Query) -> None:
        self._run = run
        self._format = format
        self._ids = prompt.ids
        self.query = query
        self.vector: Sequence[float] = ()

    def objection(self, info: EngineInfo) -> HerderError | None:
        if not (info.capabilities.embeds and info.capabilities.takes_tokens):
            return Unsupported(
                f"The model {self._run.request.model!r} does not give embeddings", param="model"
            )
        return too_long(len(self._ids), 0, context_length(info, self._format), "input")

    def recover(self) -> bool:
        return True

    async def attempt(self, engine: object, lease: Lease) -> None:
        self.vector = await cast(TokenEngine, engine).embed(new_job_id(), self._ids, self._run.call)
        lease.worker.outputs += 1
        lease.prefilled(None)
        lease.usage = Usage(prompt_tokens=len(self._ids))
        self._run.usage.add(lease.usage)
