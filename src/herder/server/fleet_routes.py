"""The routes that act on, or report on, the whole fleet."""

import asyncio
from datetime import UTC, datetime
from functools import partial
from statistics import fmean

import msgspec

from herder import __version__
from herder.core.errors import NotFound, WorkerError
from herder.fleet.health import within
from herder.fleet.member import Member
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

FLUSH_SECS = 45.0


def fleet_routes(services: Services) -> list[Route]:
    return [
        Route(method, path, partial(handler, services), Access.ADMIN)
        for method, path, handler in (
            ("POST", "/flush_cache", _flush_cache),
            ("GET", "/get_loads", _loads),
            ("GET", "/loads", _loads),
            ("GET", "/routing/requests", _recent_routes),
            ("GET", "/routing/requests/{request_id:.+}", _explain_route),
        )
    ]


async def _flush_cache(services: Services, visit: Visit) -> None:
    async def flush(member: Member) -> str | None:
        if member.engine is None:
            return "The worker has not come up yet"
        try:
            await within(FLUSH_SECS, member.engine.flush_cache())
        except WorkerError as error:
            return error.message
        services.fleet.cache_lost(member.worker)
        return None

    members = list(services.fleet.members.values())
    outcomes = list(zip(members, await asyncio.gather(*map(flush, members)), strict=True))
    flushed = [member.worker.url for member, error in outcomes if error is None]
    failed = [{"worker": member.worker.url, "error": error} for member, error in outcomes if error]
    over_grpc = sum(member.connection_mode == "grpc" for member in members)
    report = {
        "status": "partial_success" if failed else "success",
        "message": f"Flushed the cache of {len(flushed)} of {len(members)} workers",
        "workers_flushed": len(flushed),
        "total_http_workers": len(members) - over_grpc,
        "total_grpc_workers": over_grpc,
        "total_zmq_workers_skipped": 0,
        "total_workers": len(members),
    }
    visit.json(
        report | {"successful": flushed, "failed": failed} if failed else report, 206 if failed else 200
    )


async def _loads(services: Services, visit: Visit) -> None:
    workers = [member.worker for member in services.fleet.members.values()]
    ranks = [load for worker in workers for load in worker.reports]
    report: dict[str, object] = {
        "timestamp": datetime.now(UTC).isoformat(),
        "version": f"herder-{__version__}",
        "dp_rank_count": len(ranks),
        "loads": [
            {"worker": worker.url, "worker_type": worker.spec.worker_type, **msgspec.structs.asdict(load)}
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


async def _recent_routes(services: Services, visit: Visit) -> None:
    visit.json({"requests": services.router.recent(visit.number("limit", 100, 1, 1000))})


async def _explain_route(services: Services, visit: Visit) -> None:
    request_id = visit.http.match_info["request_id"]
    if (explanation := services.router.explain(request_id)) is None:
        raise NotFound(f"No recent request has the id {request_id[:128]!r}", code="request_not_found")
    visit.json(explanation)
