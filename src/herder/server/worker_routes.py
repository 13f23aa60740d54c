"""The `/workers` API, in SMG's shapes."""

import uuid
from collections import Counter
from functools import partial
from typing import Any, get_args

import msgspec

from herder.core.errors import HerderError, InvalidRequest
from herder.core.handoff import Role
from herder.engines.urls import ConnectionMode
from herder.fleet.member import Member
from herder.fleet.registry import Fleet
from herder.fleet.spec import WorkerSpec
from herder.pipeline.parser_choice import unknown_parser
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

MAX_SPEC_BYTES = 2**20
TRANSPORT_FIELDS = ("multimodal_tensor_transport", "multimodal_shm_min_bytes")
PATCHABLE = ("priority", "cost", "labels", "api_key", "health", *TRANSPORT_FIELDS)


def worker_routes(services: Services) -> list[Route]:
    one = "/workers/{worker_id}"
    return [
        Route(method, path, partial(handler, services), Access.ADMIN, _flat_error)
        for method, path, handler in (
            ("GET", "/workers", _list),
            ("POST", "/workers", _add),
            ("GET", one, _show),
            ("PATCH", one, _patch),
            ("PUT", one, _replace),
            ("DELETE", one, _remove),
            ("POST", f"{one}/drain", _drain),
            ("DELETE", f"{one}/drain", _undrain),
        )
    ]


def _flat_error(error: HerderError) -> bytes:
    code = "BAD_REQUEST" if error.status == 400 else error.code.upper()
    return msgspec.json.encode({"error": error.message.encode(errors="replace").decode(), "code": code})


def _view(member: Member) -> dict[str, object]:
    worker, spec, info = member.worker, member.worker.spec, member.worker.info
    can = info.capabilities
    kinds = ["chat", "completions", "responses", "tools"] * can.generates + ["embeddings"] * can.embeds
    facts: dict[str, object] = {"model_type": kinds}
    if info.context_length:
        facts["context_length"] = info.context_length
    cards = {model.id: msgspec.to_builtins(model) for model in spec.models}
    view: dict[str, object] = {
        "id": worker.id,
        "model_id": member.model,
        "url": worker.url,
        "models": [{"id": name, "aliases": []} | cards.get(name, {}) | facts for name in member.names],
        "worker_type": worker.role,
        "connection_mode": member.connection_mode,
        "runtime_type": info.runtime if member.engine else spec.runtime_type or info.runtime,
        "labels": info.labels | spec.labels,
        "capabilities": msgspec.to_builtins(can, order="deterministic"),
        "priority": spec.priority,
        "cost": spec.cost,
        "health": spec.health,
        "is_healthy": member.available,
        "status": worker.status,
        "circuit_breaker": member.breaker.state.name.lower(),
        "load": worker.load,
        "http2": member.connection_mode == "grpc",
        "engine_load": {"dp_rank_count": len(worker.reports), "loads": worker.reports},
    }
    given = {key: getattr(spec, key) for key in (*TRANSPORT_FIELDS, "kv_role", "zmq_handshake_address")}
    kv = worker.kv
    given |= {"bootstrap_port": kv.bootstrap_port, "kv_connector": kv.connector, "kv_engine_id": kv.engine_id}
    if (rank := worker.address.rank) is not None:
        given |= {"dp_base_url": worker.url.rpartition("@")[0], "dp_rank": rank, "dp_size": info.ranks}
    view |= {key: value for key, value in given.items() if value is not None}
    return view | {"last_error": member.problem} if member.problem else view


def _member(fleet: Fleet, visit: Visit) -> Member:
    given = visit.http.match_info["worker_id"]
    try:
        return fleet.get(str(uuid.UUID(given)))
    except ValueError:
        raise InvalidRequest(f"A worker's id is a UUID, not {given[:100]!r}") from None


async def _fields(visit: Visit) -> dict[str, Any]:
    body = (await visit.body()).removeprefix(b"\xef\xbb\xbf")
    if len(body) > MAX_SPEC_BYTES:
        raise InvalidRequest(f"A worker's description may have at most {MAX_SPEC_BYTES} bytes")
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"The body is not a JSON object: {error}") from None
    return {key: value for key, value in fields.items() if value is not None}


def _spec(fields: dict[str, Any]) -> WorkerSpec:
    if "runtime" in fields:
        fields.setdefault("runtime_type", fields["runtime"])
    for key in ("worker_type", "connection_mode", "runtime_type", "provider", "multimodal_tensor_transport"):
        if isinstance(fields.get(key), str):
            fields[key] = fields[key].strip().lower()
    try:
        spec = msgspec.convert(fields, WorkerSpec, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Invalid worker: {error}") from None
    if problem := unknown_parser(spec):
        raise InvalidRequest(f"Invalid worker: {problem}")
    return spec


def _accepted(visit: Visit, member: Member, message: str, **more: str) -> None:
    visit.json({"status": "accepted", "worker_id": member.worker.id, **more, "message": message}, 202)


async def _list(services: Services, visit: Visit) -> None:
    model = visit.http.query.get("model")
    workers = [
        _view(member) for member in services.fleet.members.values() if not model or model in member.names
    ]
    counts = Counter(f"{view[key]}_count" for view in workers for key in ("worker_type", "connection_mode"))
    stats = {
        f"{kind}_count": counts[f"{kind}_count"] for kind in (*get_args(Role), *get_args(ConnectionMode))
    }
    visit.json({"workers": workers, "total": len(workers), "stats": stats})


async def _show(services: Services, visit: Visit) -> None:
    visit.json(_view(_member(services.fleet, visit)))


async def _add(services: Services, visit: Visit) -> None:
    member = await services.registrations.add(_spec(await _fields(visit)))
    location = f"/workers/{member.worker.id}"
    visit.reply.add_header("location", location)
    _accepted(visit, member, "It gets requests once it answers", url=member.worker.url, location=location)


async def _patch(services: Services, visit: Visit) -> None:
    changes = await _fields(visit)
    member = _member(services.fleet, visit)
    fields = msgspec.to_builtins(member.worker.spec)
    for key, value in changes.items():
        if key in PATCHABLE:
            fields[key] = (
                fields[key] | value if isinstance(value, dict) and isinstance(fields[key], dict) else value
            )
        elif key in fields and value != fields[key]:
            raise InvalidRequest(f"PATCH changes only {', '.join(PATCHABLE)}; use PUT for {key}")
    services.fleet.replace(member, _spec(fields))
    await services.registrations.share(member)
    _accepted(visit, member, "Updated")


async def _replace(services: Services, visit: Visit) -> None:
    fields = await _fields(visit)
    member = _member(services.fleet, visit)
    services.fleet.replace(member, _spec({"url": member.worker.url} | fields))
    await services.registrations.share(member)
    _accepted(visit, member, "Replaced")


async def _remove(services: Services, visit: Visit) -> None:
    member = _member(services.fleet, visit)
    await services.registrations.remove(member)
    _accepted(visit, member, "It is removed once its requests have ended")


async def _drain(services: Services, visit: Visit) -> None:
    member = _member(services.fleet, visit)
    member.set_draining(True)
    await services.registrations.share(member)
    _accepted(visit, member, "It gets no new requests")


async def _undrain(services: Services, visit: Visit) -> None:
    member = _member(services.fleet, visit)
    if member.leaving:
        raise HerderError("The worker is being removed; add it again", status=409, code="worker_removed")
    member.set_draining(False)
    await services.registrations.share(member)
    _accepted(visit, member, "It gets requests again")
