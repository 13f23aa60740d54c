"""One request's time on one pool."""

import time

from msgspec import Struct, field

from herder.core.call import Call
from herder.core.events import Usage
from herder.core.request import Request
from herder.fleet.member import ANY_MODEL
from herder.fleet.worker import Worker
from herder.formats.room import Room
from herder.pipeline.pool import Pool

EXACTLY_COUNTED_BYTES = 2**20
"""Up to here a prompt is tokenized whole in a few tens of milliseconds, so a refusal gives its length."""


class Run(Struct, eq=False):
    request: Request
    call: Call
    pool: Pool
    last_resort: bool
    """No other pool could take over, so it is worth waiting for this one's workers."""
    generates: bool = True
    """Anything else has no KV cache to hand over."""
    size: int = 0
    """About how many bytes of text it has, which decides whether they are worked on in a thread."""
    usage: Usage = field(default_factory=Usage)
    """So far. It is recorded however the run ends."""
    first_output: float | None = None
    answering: bool = False
    """The caller has been given a part of the answer, so no other pool can take over."""
    connection_mode: str = "none"
    media_bytes: int = 0
    """Its share of the budget for media, which it holds to its end, for retries and migration."""
    blamed: set[Worker] = field(default_factory=set)
    """Each counts one failure at most, so that a request that no worker can serve opens no breaker."""

    def name_on(self, worker: Worker) -> str | None:
        """What this worker calls the model."""
        name = self.pool.own_names[worker]
        return self.request.model if name == ANY_MODEL else name

    def room(self) -> Room | None:
        if self.size <= EXACTLY_COUNTED_BYTES or not (format := self.pool.format):
            return None
        param = "messages" if self.request.messages else "prompt" if self.generates else "input"
        return Room(self.pool.longest_context(format), param)

    def saw_output(self) -> None:
        if self.first_output is None:
            self.first_output = time.monotonic()
