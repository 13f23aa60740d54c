"""A request's body on a prefill and a decode worker, which look like one HTTP worker to the caller."""

from herder.core.call import Call
from herder.core.errors import Unsupported
from herder.net.http1 import ReplySink
from herder.pipeline.split.legs import Legs


class SplitPost:
    def __init__(self, legs: Legs) -> None:
        self._legs = legs

    async def post(self, path: str, body: bytes, sink: ReplySink, call: Call) -> None:
        raise Unsupported("Prefill and decode workers cannot yet be paired over HTTP")
