"""The three sockets of one `ipc://` worker, and the engines on them.

An engine shakes hands once, so the sockets stay bound for as long as the worker is registered.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from herder.core.errors import Fault, SetupError, WorkerError
from herder.engines.zmq.peer import Peer, Ready, Stream
from herder.net.zmtp import Socket
from herder.wire.tensors import Buffer
from herder.wire.zmq_addresses import socket_files

log = logging.getLogger(__name__)

ADD, ABORT, UTILITY = b"\x00", b"\x01", b"\x03"
ENGINE_DEAD = b"ENGINE_CORE_DEAD"
MAX_OUTPUT_BYTES = MAX_UNSENT_BYTES = 2**30
MAX_HANDSHAKE_BYTES = 2**20


class _Greeting(msgspec.Struct):
    status: str = ""


def gone(cause: str, dispatched: bool = True) -> WorkerError:
    error = WorkerError(f"The worker failed: {cause}", Fault.UNREACHABLE)
    error.dispatched = dispatched
    return error


class Link:
    def __init__(self, path: str, count: int, silence: float) -> None:
        self._files = socket_files(path)
        self.count = count
        self.peers: dict[int, Peer] = {}
        self.streams: dict[str, Stream] = {}
        self.read_outputs: Callable[[Link, list[bytes]], None] | None = None
        self.calls: dict[int, tuple[Peer, asyncio.Future[object]]] = {}
        self._call_ids = itertools.count(1)
        self._changed = asyncio.Event()
        self._bound = False
        self._handshake = Socket(b"ROUTER", self._greet, MAX_HANDSHAKE_BYTES)
        self._requests = Socket(b"ROUTER", self._admit, MAX_HANDSHAKE_BYTES, self._came_or_went, silence)
        self._outputs = Socket(b"PULL", self._deliver, MAX_OUTPUT_BYTES)

    async def bind(self, handshake_address: str) -> None:
        """The port comes first: another gateway on this path holds it, and keeps its files."""
        self.handshake_address = handshake_address
        try:
            address = urlsplit(handshake_address)
            if not (address.hostname and address.port):
                raise ValueError(f"{handshake_address} is not tcp://HOST:PORT")
            await self._handshake.bind_port(address.hostname.replace("*", "0.0.0.0"), address.port)
            self._bound = True
            await self._requests.bind_file(self._files[0])
            await self._outputs.bind_file(self._files[1])
        except (OSError, ValueError) as error:
            advice = "" if self._bound else ". Choose another path, or set the worker's zmq_handshake_address"
            raise SetupError(f"Its sockets cannot be bound: {error}{advice}") from None

    def close(self) -> None:
        for peer in self.peers.values():
            self._fail(peer, "it was removed")
            self._tell_aborts(peer)
        self.peers.clear()
        for socket in self._handshake, self._requests, self._outputs:
            socket.close()
        for file in self._files if self._bound else ():
            with suppress(OSError):
                Path(file).unlink()

    async def until_change(self) -> None:
        await self._changed.wait()

    def living(self, rank: int | None = None) -> list[Peer]:
        return [peer for peer in self.peers.values() if peer.reachable and rank in (None, peer.index)]

    def open(self, stream: Stream, frames: Sequence[Buffer]) -> None:
        peer = stream.peer
        self._send(peer, [ADD, *frames])
        if not peer.running:
            peer.heard = time.monotonic()
        peer.running.add(stream)
        self.streams[stream.job.id] = stream

    def release(self, stream: Stream) -> None:
        self.streams.pop(stream.job.id, None)
        stream.peer.running.discard(stream)
        if not stream.ended:
            self.abort(stream.peer, stream.job.id)

    def abort(self, peer: Peer, job_id: str) -> None:
        peer.unaborted.append(job_id)
        self._tell_aborts(peer)

    async def call(self, peer: Peer, method: str, *arguments: object) -> object:
        """One of vLLM's utility calls."""
        number, reply = next(self._call_ids), asyncio.get_running_loop().create_future()
        self._send(peer, [UTILITY, msgspec.msgpack.encode([0, number, method, arguments])])
        self.calls[number] = peer, reply
        try:
            return await reply
        finally:
            del self.calls[number]

    def fail_all(self, cause: str, rank: int | None = None) -> None:
        for peer in self.living(rank):
            self._fail(peer, cause)

    def _tell_aborts(self, peer: Peer) -> None:
        with suppress(WorkerError):
            self._send(peer, [ABORT, msgspec.msgpack.encode(peer.unaborted)])
            peer.unaborted.clear()

    def _send(self, peer: Peer, frames: Sequence[Buffer]) -> None:
        if self.peers.get(peer.index) is not peer:
            raise gone("its engine has stopped", dispatched=False)
        if not (connection := self._requests.partners.get(peer.identity)):
            raise gone("its engine is not connected", dispatched=False)
        if connection.unsent_bytes > MAX_UNSENT_BYTES and frames[0] != ABORT:
            raise WorkerError("The worker takes no requests at present", Fault.BUSY, status=503)
        connection.send(frames)

    def _came_or_went(self, identity: bytes) -> None:
        """What was sent on an earlier connection may be lost, also if a new one has taken its place."""
        peer = self.peers.get(int.from_bytes(identity, "little"))
        if peer and peer.identity == identity:
            peer.reachable = identity in self._requests.partners
            self._fail(peer, "its engine is gone")
            self._tell_aborts(peer)
            self._announce()

    def _fail(self, peer: Peer, cause: str) -> None:
        for stream in peer.running:
            stream.fail(gone(cause))
        for owner, reply in self.calls.values():
            if owner is peer and not reply.done():
                reply.set_exception(gone(cause))

    def _forget(self, index: int, cause: str) -> None:
        if peer := self.peers.pop(index, None):
            self._fail(peer, cause)
            self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _index(self, identity: bytes) -> int | None:
        index = int.from_bytes(identity, "little")
        if len(identity) == 2 and index < self.count:
            return index
        log.warning("An engine on %s has an index beyond --zmq-engine-count", self.handshake_address)
        return None

    def _greet(self, identity: bytes, frames: list[bytes]) -> None:
        greeting = msgspec.msgpack.decode(frames[-1], type=_Greeting)
        if greeting.status == "HELLO" and (index := self._index(identity)) is not None:
            self._forget(index, "its engine was restarted")
            absent = dict.fromkeys(
                ("coordinator_input", "coordinator_output", "frontend_stats_publish_address")
            )
            addresses = {
                "inputs": [f"ipc://{self._files[0]}"],
                "outputs": [f"ipc://{self._files[1]}"],
                **absent,
            }
            init = msgspec.msgpack.encode({"addresses": addresses, "parallel_config": {}})
            self._handshake.partners[identity].send([init])

    def _admit(self, identity: bytes, frames: list[bytes]) -> None:
        if (index := self._index(identity)) is not None:
            self._forget(index, "its engine was restarted")
            self.peers[index] = Peer(index, msgspec.msgpack.decode(frames[-1], type=Ready))
            self._announce()

    def _deliver(self, identity: bytes, frames: list[bytes]) -> None:
        if frames[0] != ENGINE_DEAD:
            try:
                if self.read_outputs:
                    self.read_outputs(self, frames)
            except (ValueError, RecursionError) as error:
                # Any job's tokens may have been in it.
                log.warning("An engine on %s sent a malformed message: %s", self.handshake_address, error)
                self.fail_all("it sent a malformed message")
        elif self.count == 1:
            self._forget(0, "its engine died")
        else:
            # It does not say which. That one will soon be unreachable.
            self.fail_all("one of its engines died")
