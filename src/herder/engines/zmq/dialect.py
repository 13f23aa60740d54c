"""What differs between the engines on a ZMQ link."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct

from herder.core.capabilities import Capabilities
from herder.core.job import Job, TokenSink
from herder.engines.zmq.link import Link
from herder.engines.zmq.peer import Peer, Ready
from herder.wire.tensors import Buffer


class Findings(Struct, frozen=True):
    capabilities: Capabilities
    vocab_size: int | None = None


class ZmqDialect(ABC):
    runtime: ClassVar[str]

    @abstractmethod
    async def examine(self, link: Link, peer: Peer, labels: Mapping[str, str]) -> Findings:
        """`labels` are the operator's word on what the engine does not tell."""

    @abstractmethod
    def request(self, job: Job, ready: Ready, can: Capabilities) -> list[Buffer]:
        """The frames of an add. It may compute, if the job has media."""

    @abstractmethod
    def read_outputs(self, link: Link, frames: list[bytes]) -> None:
        """Passes one step's outputs to their streams. Raises `ValueError` if they are malformed."""

    def watched(self, job: Job, sink: TokenSink) -> TokenSink:
        return sink

    async def flush(self, link: Link, peer: Peer) -> bool:
        return False
