"""An engine process for each rank, which connects to the gateway's sockets."""

import asyncio
import shutil
import tempfile
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import zmq
import zmq.asyncio

from herder.core.errors import SetupError
from herder.sim.answer import Answer, Step
from herder.sim.backend import Backend
from herder.sim.script import Interrupted, Reply, SimCall, refusal
from herder.sim.sockets import reserve_port
from herder.sim.zmq.base import Codec, Fatal, Output
from herder.sim.zmq.tokenspeed import TokenSpeedCodec
from herder.sim.zmq.vllm import VllmCodec
from herder.wire.zmq_addresses import engine_identity, handshake_address, handshake_port

CODECS: dict[str, type[Codec]] = {"vllm": VllmCodec, "tokenspeed": TokenSpeedCodec}
RECONNECT_MS = 20
PATHS_TRIED = 100


def free_ipc_path(folder: Path, reservations: ExitStack) -> str:
    """A path's hash decides its handshake port, so one that is taken at random may have another's."""
    for number in range(PATHS_TRIED):
        if reserve_port(handshake_port(path := f"{folder}/engine-{number}"), reservations):
            return path
    raise SetupError("no port is free for the handshake of a ZMQ worker")


class ZmqFront:
    scheme = "ipc"

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._reservations = ExitStack()
        folder = Path(tempfile.gettempdir(), f"herder-sim-{backend.station.engine_id[:13]}")
        self._own_folder = None if backend.spec.ipc_path else folder
        path = backend.ipc_path = backend.ipc_path or free_ipc_path(folder, self._reservations)
        self._address = backend.spec.handshake_address or handshake_address(path)
        self.url = f"ipc://{path}"

    async def listen(self, host: str, port: int) -> int:
        self._context = zmq.asyncio.Context()
        self._context.linger = 0
        self._context.reconnect_ivl = RECONNECT_MS
        self._context.hwm = 0
        self._cores = [_Core(self._backend, self._context, rank) for rank in range(self._backend.spec.ranks)]
        for core in self._cores:
            core.spawn(core.run(self._address))
        return 0

    async def kill(self) -> None:
        for core in self._cores:
            core.die()
        await asyncio.gather(*(task for core in self._cores for task in core.tasks), return_exceptions=True)
        self._context.destroy()
        self._reservations.close()
        if self._own_folder and not any(self._own_folder.glob("*")):
            shutil.rmtree(self._own_folder, ignore_errors=True)


class _Core:
    def __init__(self, backend: Backend, context: zmq.asyncio.Context, rank: int) -> None:
        self._backend = backend
        self._codec = CODECS[backend.spec.runtime](backend, rank)
        self._rank = rank
        self._handshake, self._requests = context.socket(zmq.DEALER), context.socket(zmq.DEALER)
        self._handshake.identity = self._requests.identity = engine_identity(rank)
        self._outputs = zmq.Socket(context, zmq.PUSH)
        self._outputs.linger = self._outputs.hwm = 0
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._batch: list[Output] = []
        self.tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task

    def die(self) -> None:
        for task in self.tasks:
            task.cancel()
        for socket in self._handshake, self._requests, self._outputs:
            socket.close()

    async def run(self, address: str) -> None:
        await self._shake_hands(address)
        # vLLM's input thread ends at a request that it cannot decode, and the process lives on.
        with suppress(Fatal):
            while True:
                kind, *frames = await self._requests.recv_multipart()
                if kind == b"\x00":
                    self._add(frames)
                elif kind == b"\x01":
                    self.spawn(self._abort(msgspec.msgpack.decode(frames[0], type=list[str])))
                elif reply := self._codec.utility(frames[0]):
                    self._outputs.send(reply)

    async def _shake_hands(self, address: str) -> None:
        def status(word: str) -> bytes:
            return msgspec.msgpack.encode({"status": word, "local": True, "headless": True})

        self._handshake.connect(address)
        await self._handshake.send(status("HELLO"))
        addresses = msgspec.msgpack.decode(await self._handshake.recv())["addresses"]
        self._outputs.connect(addresses["outputs"][0])
        self._requests.connect(addresses["inputs"][0])
        await self._handshake.send(status("READY"))
        await self._requests.send(msgspec.msgpack.encode(self._codec.ready()))

    def _add(self, frames: list[bytes]) -> None:
        call = SimCall("add", None, {}, self._backend.tokenizer, rank=self._rank)
        if self._codec.read_add(call, frames):
            self._jobs[call.id] = self.spawn(self._generate(call))

    async def _abort(self, ids: list[str]) -> None:
        await self._backend.awake.wait()
        for id in ids:
            if task := self._jobs.pop(id, None):
                task.cancel()

    async def _generate(self, call: SimCall) -> None:
        async def send(choice: int, position: int, step: Step, finished: Answer | None) -> None:
            self._emit(Output(call, position, step.ids, finished))

        backend = self._backend
        try:
            with backend.recording(call):
                await backend.admit(call, call.prompts)
                if not isinstance(reply := backend.script.next_reply(call), Reply):
                    raise refusal("A raw reply can only be sent over HTTP", 500)
                await backend.play(call, reply, backend.answers(call, self._codec.limits(call), reply), send)
        except Interrupted as interruption:
            if (kind := interruption.failure.kind) == "die":
                self.die()
            else:
                self._emit(Output(call, -1, (), Answer([], "error" if kind == "status" else "abort")))
        finally:
            self._jobs.pop(call.id, None)

    def _emit(self, output: Output) -> None:
        """The jobs of one step wake in one turn of the loop, and leave in one message."""
        if not self._batch:
            asyncio.get_running_loop().call_soon(self._flush)
        self._batch.append(output)

    def _flush(self) -> None:
        batch, self._batch = self._batch, []
        if not self._outputs.closed:
            self._outputs.send_multipart(self._codec.step(batch))
