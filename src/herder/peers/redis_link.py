"""The link between replicas. Redis carries their packets, owns their limits and keeps their tables."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.msgpack import Decoder, encode
from redis.asyncio.client import PubSub
from redis.exceptions import RedisError

from herder.peers.bus import Bus
from herder.peers.ledger import PLACE_SECS, SLOT_RETRY_SECS, Batch, Outcome
from herder.peers.stopping import stop
from herder.peers.table import Row, Table, is_forgotten, remembered
from herder.store.redis.client import outage_of, redis_client

log = logging.getLogger(__name__)

CALL_SECS = 1.0
BEAT_SECS = 1.0
SILENCE_SECS = 5.0
"""After this long, a replica counts as dead: its load is cleared and its slots are free."""
RECONNECT_SECS = 0.5
SYNC_SECS = 10.0
CONNECTIONS = 4
MAX_UNSENT_BYTES = 16 * 2**20


class Envelope(Struct, array_like=True):
    sender: str
    gateway: str
    kind: Literal["post", "meet", "bye"] = "post"
    """`meet` says: I know nothing of you, and what follows is all that you need know of me."""
    packet: bytes = b""


class RedisLink:
    near = False

    def __init__(self, url: str, bus: Bus, gateway: str, tables: Sequence[Table[Any]]) -> None:
        self._redis = redis_client(url, "--state-url", CONNECTIONS, CALL_SECS)
        self._script = self._redis.register_script(files(__package__).joinpath("ledger.lua").read_text())
        # Channels, unlike keys, are common to all of a server's databases.
        self._prefix = f"herder:state:{self._redis.connection_pool.connection_kwargs.get('db') or 0}"
        self._bus = bus
        self._gateway = gateway
        self._tables = tables
        self._heard: dict[str, float] = {}
        self._unburied: list[str] = []
        self._echo = 0.0
        self._unsent: list[tuple[str, bytes]] = []
        self._unsent_bytes = 0
        self._to_send, self._to_sync = asyncio.Event(), asyncio.Event()
        self._problem: asyncio.Future[BaseException] | None = None
        self._decode = Decoder(Envelope).decode
        self.up = False
        self.tried = asyncio.Event()

    async def run(self) -> None:
        for table in self._tables:
            table.on_write = lambda *_: self._to_sync.set()
        while True:
            cause = await self._connected()
            if self.up or not self.tried.is_set():
                reason = outage_of(cause) or repr(cause)
                log.warning("Shared state is out of reach (%s); serving on local state", reason)
            self.up = False
            self.tried.set()
            for peer in list(self._heard):
                self._forget(peer)
            with contextlib.suppress(RedisError, OSError):
                await self._redis.connection_pool.disconnect()
            await asyncio.sleep(RECONNECT_SECS)

    async def close(self) -> None:
        if self.up:
            self._post(None, "bye")
            with contextlib.suppress(RedisError, OSError):
                async with asyncio.timeout(CALL_SECS):
                    await self._sync_tables()
                    await self._publish()
        self.up = False
        await self._redis.aclose()

    def send(self, packet: bytes, to: str | None) -> None:
        self._post(to, "post", packet)

    def bury(self, process: str) -> None:
        """Frees the places of one of this gateway's processes, and says its goodbye to the replicas."""
        if self.up:
            self._unburied.append(process)
            self._to_send.set()

    async def settle(self, batch: Batch) -> Outcome | None:
        if not self.up or (self._problem and self._problem.done()):
            return None
        try:
            async with asyncio.timeout(CALL_SECS):
                arguments = msgspec.json.encode(batch), SILENCE_SECS, PLACE_SECS, SLOT_RETRY_SECS
                return msgspec.json.decode(await self._script([self._prefix], arguments), type=Outcome)
        except Exception as error:  # Whatever it is, requests wait for an answer.
            self._fail(error)
            return None

    async def _connected(self) -> BaseException:
        """Returns what ended the connection."""
        self._problem = asyncio.get_running_loop().create_future()
        self._unsent, self._unsent_bytes = [], 0
        pubsub, tasks = self._redis.pubsub(), []
        try:
            await pubsub.subscribe(self._prefix, f"{self._prefix}:{self._bus.name}")
            await pubsub.get_message(timeout=CALL_SECS)
            await self._sync_tables()
            if self.tried.is_set():
                log.info("Shared state is back")
            self.up, self._echo = True, time.monotonic()
            self.tried.set()
            for work in (self._listen(pubsub), self._keep_publishing(), self._keep_syncing(), self._beat()):
                tasks.append(task := asyncio.create_task(work))
                task.add_done_callback(
                    lambda task: self._fail(None if task.cancelled() else task.exception())
                )
            return await self._problem
        except Exception as error:
            return error
        finally:
            await stop(tasks)
            with contextlib.suppress(RedisError, OSError):
                await pubsub.aclose()

    def _fail(self, error: BaseException | None) -> None:
        if error and self._problem and not self._problem.done():
            self._problem.set_result(error)

    def _post(self, to: str | None, kind: Literal["post", "meet", "bye"], packet: bytes = b"") -> None:
        if self._unsent_bytes > MAX_UNSENT_BYTES:
            return self._fail(TimeoutError())
        channel = f"{self._prefix}:{to}" if to else self._prefix
        self._unsent.append((channel, encode(Envelope(self._bus.name, self._gateway, kind, packet))))
        self._unsent_bytes += len(packet)
        return self._to_send.set()

    async def _keep_publishing(self) -> None:
        while await self._to_send.wait():
            self._to_send.clear()
            while self._unburied:
                await self.settle(Batch(process := self._unburied.pop()))
                self._unsent.append((self._prefix, encode(Envelope(process, self._gateway, "bye"))))
            await self._publish()

    async def _publish(self) -> None:
        unsent, self._unsent, self._unsent_bytes = self._unsent, [], 0
        async with self._redis.pipeline(transaction=False) as pipeline:
            for channel, envelope in unsent:
                pipeline.publish(channel, envelope)
            await pipeline.execute()

    async def _listen(self, pubsub: PubSub) -> None:
        while True:
            message = await pubsub.get_message(ignore_subscribe_messages=True, timeout=BEAT_SECS)
            if message:
                with contextlib.suppress(msgspec.DecodeError):
                    self._take(self._decode(message["data"]))

    def _take(self, envelope: Envelope) -> None:
        peer = envelope.sender
        self._echo = time.monotonic()
        if envelope.gateway == self._gateway:
            return None
        if envelope.kind == "bye":
            return self._forget(peer)
        if envelope.kind == "meet" or peer not in self._heard:
            if envelope.kind != "meet":
                self._post(peer, "meet")
            self._bus.joined(peer, self)
        self._heard[peer] = self._echo
        return self._bus.received(peer, envelope.packet, self) if envelope.packet else None

    async def _beat(self) -> None:
        """Silence is measured against the latest message, so that a pause of this process blames nobody."""
        quiet_beats, echo = 0, self._echo
        while quiet_beats * BEAT_SECS < SILENCE_SECS:
            self._post(None, "post")
            await asyncio.sleep(BEAT_SECS)
            quiet_beats, echo = (quiet_beats + 1 if echo == self._echo else 0), self._echo
            for peer in [peer for peer, heard in self._heard.items() if echo - heard > SILENCE_SECS]:
                self._forget(peer)
        raise TimeoutError

    def _forget(self, peer: str) -> None:
        if self._heard.pop(peer, None):
            self._bus.left(peer)

    async def _keep_syncing(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SYNC_SECS):
                    await self._to_sync.wait()
            self._to_sync.clear()
            await self._sync_tables()

    async def _sync_tables(self) -> None:
        """Two replicas may overwrite each other here. Both hold the later row, and the next pass mends it."""
        redis: Any = self._redis
        for table in self._tables:
            key, now, stored = f"{self._prefix}:table:{table.name}", time.time(), {}
            for name, row in (await redis.hgetall(key)).items():
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                    stored[name.decode()] = msgspec.msgpack.decode(row, type=Row)
            table.merge(stored)
            kept = remembered(table.rows, now)
            if newer := {name: encode(row) for name, row in kept.items() if row != stored.get(name)}:
                await redis.hset(key, mapping=newer)
            if old := [name for name, row in stored.items() if is_forgotten(row, now) and name not in kept]:
                await redis.hdel(key, *old)
