"""The routes that start and stop the engines' own profilers."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from herder.api.fields import Fields, Leftovers, invalid
from herder.core.errors import WorkerError
from herder.engines.base import Profiles
from herder.engines.urls import parse_worker_url
from herder.fleet.health import within
from herder.fleet.member import Member
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

PROFILER_SECS = 600.0
"""An engine answers a stop only when it has written its trace."""


def profile_routes(services: Services) -> list[Route]:
    return [
        Route("POST", "/start_profile", partial(_start, services), Access.ADMIN),
        Route("POST", "/stop_profile", partial(_stop, services), Access.ADMIN),
    ]


def servers_of(members: list[Member]) -> dict[str, Member]:
    """By address. The ranks of one engine share a server, and a provider is not ours to look into."""
    own = [each for each in members if not each.worker.info.capabilities.hosted]
    return {str(replace(each.worker.address, rank=None)): each for each in own}


async def _start(services: Services, visit: Visit) -> None:
    fields = await _fields(visit)
    url = fields.optional("url", str)
    options = _read_options(fields)
    await _on_engines(services, visit, url, "Started", lambda engine: engine.start_profile(options))


async def _stop(services: Services, visit: Visit) -> None:
    url = (await _fields(visit)).optional("url", str)
    await _on_engines(services, visit, url, "Stopped", lambda engine: engine.stop_profile())


async def _fields(visit: Visit) -> Fields:
    body = await visit.body()
    return Fields.of_body(body) if body.strip() else Fields({}, "", Leftovers())


def _read_options(fields: Fields) -> dict[str, object]:
    activities = fields.optional("activities", list)
    if any(type(each) is not str for each in activities or ()):
        raise invalid("activities", "expected an array of strings", "invalid_type")
    options = {
        "output_dir": fields.optional("output_dir", str),
        "start_step": fields.integer("start_step", 0),
        "num_steps": fields.integer("num_steps", 1),
        "activities": activities,
        **{key: fields.optional(key, bool) for key in ("with_stack", "record_shapes", "profile_by_stage")},
        **fields.values,
    }
    return {key: value for key, value in options.items() if value is not None}


async def _on_engines(
    services: Services, visit: Visit, url: str | None, done: str, act: Callable[[Profiles], Awaitable[None]]
) -> None:
    async def problem_of(member: Member) -> str | None:
        if not isinstance(engine := member.engine, Profiles):
            return "The worker has no profiler" if engine else "The worker has not come up yet"
        try:
            await within(PROFILER_SECS, act(engine))
        except WorkerError as error:
            return error.message
        return None

    servers = servers_of(list(services.fleet.members.values()))
    if url is not None:
        wanted = str(replace(parse_worker_url(url), rank=None))
        servers = {address: member for address, member in servers.items() if address == wanted}
    problems = dict(zip(servers, await asyncio.gather(*map(problem_of, servers.values())), strict=True))
    failed = [{"worker": address, "error": problem} for address, problem in problems.items() if problem]
    successful = [address for address, problem in problems.items() if not problem]
    status, word = (404, "error") if not servers else (206, "partial_success") if failed else (200, "success")
    outcome = f"{done} the profiler of {len(successful)} of {len(servers)} workers"
    report = {
        "status": word,
        "message": outcome if servers else "No worker matches",
        "workers_profiled": len(successful),
        "total_workers": len(servers),
    }
    visit.json(report | {"successful": successful, "failed": failed} if failed else report, status)
