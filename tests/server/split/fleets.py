"""A gateway in front of simulated workers in any topology."""

from dataclasses import dataclass

from herder.sim.fabric import Fabric
from herder.sim.worker import SimWorker
from tests.server.rig import Client, eventually


def engine(transport, runtime="vllm", **options):
    return {"protocol": transport, "runtime": runtime, **options}


ENGINES = {
    "vllm-http": engine("http"),
    "vllm-grpc": engine("grpc"),
    "vllm-zmq": engine("zmq"),
    "vllm-0.35-zmq": engine("zmq", version="0.35.0"),
    "mooncake-grpc": engine("grpc", kv_connector="MooncakeConnector"),
    "sglang-http": engine("http", "sglang"),
    "sglang-grpc": engine("grpc", "sglang"),
    "tokenspeed-grpc": engine("grpc", "tokenspeed"),
    "tokenspeed-zmq": engine("zmq", "tokenspeed"),
    "trtllm-grpc": engine("grpc", "trtllm"),
    "mlx-grpc": engine("grpc", "mlx"),
}
ROLES = {"single": ["regular"], "pd": ["prefill", "decode"], "epd": ["encode", "prefill", "decode"]}
WITHOUT_ROLES = ("tokenspeed-zmq", "trtllm-grpc", "mlx-grpc")
"""These have no flag for a role, so an operator can only list a plain one."""


@dataclass
class Fleet:
    client: Client
    fabric: Fabric
    roles: dict[str, list[SimWorker]]

    @property
    def workers(self):
        return [worker for workers in self.roles.values() for worker in workers]

    @property
    def answering(self):
        return self.roles.get("decode") or self.roles["regular"]

    def __getitem__(self, role):
        (worker,) = self.roles[role]
        return worker

    def calls(self, role):
        return [call for worker in self.roles[role] for call in worker.calls]

    async def settled(self, expiring=False):
        """No lease, generation or buffer is left.

        What prefill or an encoder has already set aside, no call of these engines can free: it expires.
        """
        await self.client.until_loads(*[0] * len(self.workers))
        await eventually(lambda: not any(worker.running for worker in self.workers))
        if expiring:
            self.fabric.expire()
        await eventually(lambda: not self.fabric.pending, seconds=10)
        assert self.fabric.mismatched == 0


async def open_fleet(rig, names, topology="pd", each=1, options=None, **settings):
    """`names` is one of `ENGINES`, or "prefill's+decode's"."""
    first, _, last = names.partition("+")
    fabric, roles = Fabric(), {}
    for role in ROLES[topology]:
        name = (last or first) if role == "decode" else first
        plain = name in WITHOUT_ROLES or (role == "encode" and name != "tokenspeed-grpc")
        spec = ENGINES[name] | {"role": "regular" if plain else role, "fabric": fabric} | (options or {})
        roles[role] = [await rig.worker(**spec) for _ in range(each)]
    fleet = Fleet(await rig.gateway(**{"history_backend": "memory"} | settings), fabric, roles)
    for role, workers in roles.items():
        for worker in workers:
            await register(fleet.client, worker, role)
    await fleet.client.until_statuses(*["ready"] * len(fleet.workers))
    return fleet


async def register(client, worker, role):
    spec = {"url": worker.url, "worker_type": role}
    if worker.protocol == "zmq":
        # None of this is on the wire.
        spec |= {"runtime_type": worker.spec.runtime, "model_id": worker.model}
        spec["labels"] = {"tokenizer_path": str(worker.tokenizer.folder)}
    reply = await client.post("/workers", spec)
    assert reply.status == 202, reply.raw
