"""The handoffs of SGLang and TokenSpeed: all legs start at once, and wait for each other in rooms."""

from collections.abc import Callable
from contextlib import ExitStack

from herder.core.prompt import TokenIds
from herder.sim.fabric import Meeting, Side
from herder.sim.legs.base import Leg, Station, is_at
from herder.sim.script import SimCall, refusal


class ParallelLeg(Leg):
    def __init__(self, station: Station, call: SimCall) -> None:
        self._station = station
        self._call = call
        self._rooms = ExitStack()
        self._meetings: list[Meeting] = []
        call.leg = station.spec.role

    async def prepare(self, choice: int, prompt: TokenIds) -> bool:
        call, fabric = self._call, self._station.fabric
        if not call.rooms:
            raise refusal("Invalid request: Disaggregated request received without bootstrap room id.")
        if choice >= len(call.rooms):
            raise fabric.mismatch("Several choices cannot share a room")
        if not choice:
            await self._enter()
        meeting, room = self._meetings[choice], call.rooms[choice]
        if call.leg == "prefill":
            await fabric.wait(meeting.decode_came, f"decode in room {room.number}")
            return False
        await fabric.wait(meeting.filled, f"prefill in room {room.number}")
        cargo = meeting.cargo
        assert cargo is not None
        if not is_at(cargo, room.host, room.port) or room.prefill_rank not in (None, cargo.rank):
            raise fabric.mismatch(f"Room {room.number} is not at {room.host}:{room.port}, or on that rank")
        self._station.accept(call, prompt, cargo)
        return True

    async def _enter(self) -> None:
        call, fabric = self._call, self._station.fabric
        for room in call.rooms:
            side: Side = "prefill" if call.leg == "prefill" else "decode"
            self._meetings.append(self._rooms.enter_context(fabric.meeting(side, room.number)))
            if side == "decode":
                self._meetings[-1].decode_came.set()
        if call.leg == "prefill":
            await receive_embeddings(self._station, call)

    def hand_over(self, choice: int, prompt: TokenIds, pin: Callable[[], Callable[[], None]]) -> None:
        self._meetings[choice].cargo = self._station.cargo(self._call, prompt)
        self._meetings[choice].filled.set()

    def close(self, ended: bool) -> None:
        self._rooms.close()


def offer_embedding(station: Station, call: SimCall, room: int) -> None:
    station.fabric.use_room("encoder", room)
    station.fabric.hold(("embedding", room), station.cargo(call))


async def receive_embeddings(station: Station, call: SimCall) -> None:
    fabric = station.fabric
    for index, room in call.embedding_rooms.items():
        fabric.use_room("encoded", room.number)
        cargo = await fabric.await_claim(("embedding", room.number), f"the embedding of item {index}")
        if not is_at(cargo, room.host, room.port):
            raise fabric.mismatch(f"The encoder of item {index} is not at {room.host}:{room.port}")
        if cargo.hashes != (call.media[index].hash,):
            raise fabric.mismatch(f"Room {room.number} holds the embedding of another item than {index}")
        fabric.moved_embeddings += 1
