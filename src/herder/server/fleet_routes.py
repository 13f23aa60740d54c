"""The routes that act on, or report on, the whole fleet."""

import asyncio
from collections import Counter
from datetime import UTC, datetime
from functools import partial
from statistics import fmean

import msgspec

from herder import __version__
from herder.core.errors import NotFound, WorkerError
from herder.fleet.health import within
from herder.fleet.member import Member
from herder.pipeline.tenants.usage import REQUESTS, TOKENS
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

FLUSH_SECS = 45.0
CANNOT = 501


def fleet_routes(services: Services) -> list[Route]:
    return [
        Route(method, path, partial(handler, services), Access.ADMIN)
        for method, path, handler in (
            ("POST", "/flush_cache", _flush_cache),
            ("GET", "/get_loads", _loads),
            ("GET", "/loads", _loads),
            ("GET", "/usage", _usage),
            ("GET", "/routing/requests", _recent_routes),
            ("GET", "/routing/requests/{request_id:.+}", _explain_route),
        )
    ]


async def _flush_cache(services: Services, visit: Visit) -> None:
    members = list(services.fleet.members.values())
    errors = dict(zip(members, await asyncio.gather(*map(_flush, members)), strict=True))
    flushed = [member for member, error in errors.items() if error is None]
    skipped = [member for member, error in errors.items() if error and error.status == CANNOT]
    failed = [
        {"worker": member.worker.url, "error": error.message}
        for member, error in errors.items()
        if error and error.status != CANNOT
    ]
    for member in flushed:
        services.decisions.cache_flushed(member.worker)
    modes = Counter(member.connection_mode for member in members)
    report: dict[str, object] = {
        "status": "partial_success" if failed else "success",
        "message": f"Flushed the cache of {len(flushed)} of {len(members)} workers",
        "workers_flushed": len(flushed),
        "workers_skipped": len(skipped),
        "workers_failed": len(failed),
        **{f"total_{mode}_workers": modes[mode] for mode in ("http", "grpc", "zmq", "unknown")},
        "total_zmq_workers_skipped": sum(member.connection_mode == "zmq" for member in skipped),
        "total_workers": len(members),
        "skipped": [member.worker.url for member in skipped],
    }
    if failed:
        report |= {"successful": [member.worker.url for member in flushed], "failed": failed}
    visit.json(report, 206 if failed else 200)


async def _flush(member: Member) -> WorkerError | None:
    if member.engine is None:
        return WorkerError("The worker has not come up yet")
    if not member.worker.info.capabilities.flushes:
        return WorkerError("The worker cannot flush its cache", status=CANNOT)
    try:
        await within(FLUSH_SECS, member.engine.flush_cache())
    except WorkerError as error:
        return error
    return None


async def _loads(services: Services, visit: Visit) -> None:
    workers = [member.worker for member in services.fleet.members.values()]
    ranks = [load for worker in workers for load in worker.reports]
    report: dict[str, object] = {
        "timestamp": datetime.now(UTC).isoformat(),
        "version": f"herder-{__version__}",
        "dp_rank_count": len(ranks),
        "loads": [
            {"worker": worker.url, "worker_type": worker.role, **msgspec.structs.asdict(load)}
            for worker in workers
            for load in worker.reports
        ],
        # The shape that SMG had until 1.9.
        "workers": [
            {"worker": worker.url, "load": worker.load, "details": {"loads": worker.reports}}
            for worker in workers
        ],
    }
    if ranks:
        report["aggregate"] = {
            "total_running_reqs": sum(load.num_running_reqs for load in ranks),
            "total_waiting_reqs": sum(load.num_waiting_reqs for load in ranks),
            "total_reqs": sum(load.num_total_reqs for load in ranks),
            "avg_token_usage": fmean(load.token_usage for load in ranks),
            "avg_throughput": fmean(load.gen_throughput for load in ranks),
            "avg_utilization": fmean(load.utilization for load in ranks),
        }
    visit.json(report)


async def _usage(services: Services, visit: Visit) -> None:
    readings = await services.meter.read()
    tenants = {tenant: {"requests": int(count)} for (tenant,), (count,) in readings[REQUESTS].series.items()}
    for (tenant, kind), (count,) in readings[TOKENS].series.items():
        tenants.setdefault(tenant, {})[f"{kind}_tokens"] = int(count)
    visit.json({"tenants": tenants})


async def _recent_routes(services: Services, visit: Visit) -> None:
    visit.json({"requests": await services.decisions.recent(visit.number("limit", 100, 1, 1000))})


async def _explain_route(services: Services, visit: Visit) -> None:
    request_id = visit.http.match_info["request_id"]
    if (explanation := await services.decisions.explain(request_id)) is None:
        raise NotFound(f"No recent request has the id {request_id[:128]!r}", code="request_not_found")
    visit.json(explanation)
