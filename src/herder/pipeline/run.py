"""One request's time on one pool."""

import time

from herder.core.call import Call
from herder.core.events import Usage
from herder.core.request import Request
from herder.fleet.member import ANY_MODEL
from herder.fleet.worker import Worker
from herder.pipeline.pool import Pool


class Run:
    __slots__ = (
        "answering",
        "blamed",
        "call",
        "connection_mode",
        "first_output",
        "generates",
        "last_resort",
        "media_bytes",
        "pool",
        "request",
        "usage",
    )

    def __init__(
        self, request: Request, call: Call, pool: Pool, last_resort: bool, generates: bool = True
    ) -> None:
        self.request = request
        self.call = call
        self.pool = pool
        self.last_resort = last_resort
        """No other pool could take over, so it is worth waiting for this one's workers."""
        self.generates = generates
        """Anything else has no KV cache to hand over."""
        self.usage = Usage()
        """So far. It is recorded however the run ends."""
        self.first_output: float | None = None
        self.answering = False
        """The caller has been given a part of the answer, so no other pool can take over."""
        self.connection_mode = "none"
        self.media_bytes = 0
        """Its share of the budget for media, which it holds to its end, for retries and migration."""
        self.blamed: set[Worker] = set()
        """Each counts one failure at most, so that a request that no worker can serve opens no breaker."""

    def name_on(self, worker: Worker) -> str | None:
        """What this worker calls the model."""
        name = self.pool.own_names[worker]
        return self.request.model if name == ANY_MODEL else name

    def saw_output(self) -> None:
        if self.first_output is None:
            self.first_output = time.monotonic()
