"""Sends a suite's cases one at a time and then all at once, and judges the replies."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from herder.api.sse import split_events
from herder.settings.smoke import SmokeSettings
from herder.smoke.checks import Absent
from herder.smoke.suite import Case, Goldens, Suite

MAX_REPLY_BYTES = 64 * 2**20
SHOWN_CHARS = 500
FAILURE_EVENTS = ("error", "response.failed")


@dataclass
class Result:
    case: Case
    phase: str
    seconds: float = 0
    values: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


class Runner:
    def __init__(self, suite: Suite, settings: SmokeSettings, report: Callable[[Result], None]) -> None:
        self._suite = suite
        self._settings = settings
        self._report = report
        self._goldens: Goldens = {} if settings.update else suite.read_goldens()

    async def run(self, url: str, api_key: str | None) -> Goldens | None:
        """With `--update`, the answers given alone are returned as new goldens, if nothing at all fails."""
        settings, cases = self._settings, self._suite.cases
        async with aiohttp.ClientSession(
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=aiohttp.ClientTimeout(total=settings.timeout_secs),
        ) as session:
            alone = [self._judge(await _ask(session, url, case, "alone")) for case in cases]
            asked = [_ask(session, url, case, "together") for case in cases for _ in range(settings.copies)]
            copies = await asyncio.gather(*asked)
        together = [
            self._judge(*copies[number * settings.copies : (number + 1) * settings.copies], alone=own)
            for number, own in enumerate(alone)
        ]
        if settings.update and not any(result.problems for result in alone + together):
            return {result.case.name: _kept(result) for result in alone}
        return None

    def _judge(self, *copies: Result, alone: Result | None = None) -> Result:
        case = copies[0].case
        goldens = self._goldens.get(case.name, {})
        problems = [problem for copy in copies for problem in copy.problems]
        for check, copy in ((check, copy) for check in case.checks for copy in copies):
            if check.place not in copy.values:
                continue
            if not check.needs_golden:
                complaint, expected = "does not follow its schema", None
            elif alone and check.place in alone.values:
                complaint, expected = "differs from the answer given alone", alone.values[check.place]
            elif check.place in goldens:
                complaint, expected = "differs from its golden", goldens[check.place]
            else:
                if not self._settings.update:
                    problems.append(f"{check.place} has no golden; --update writes one")
                continue
            if difference := check.difference(expected, copy.values[check.place]):
                problems.append(f"{check.place or 'The reply'} {complaint}:\n{difference}")
        seconds = max(copy.seconds for copy in copies)
        result = Result(case, copies[0].phase, seconds, copies[0].values, list(dict.fromkeys(problems)))
        self._report(result)
        return result


def _kept(result: Result) -> dict[str, Any]:
    return {check.place: result.values[check.place] for check in result.case.checks if check.needs_golden}


async def _ask(session: aiohttp.ClientSession, url: str, case: Case, phase: str) -> Result:
    result, started = Result(case, phase), time.monotonic()
    try:
        reply = await _fetch(session, url, case)
        for check in case.checks:
            try:
                result.values[check.place] = check.pick(reply)
            except Absent:
                result.problems.append(f"The reply has nothing at {check.place}: {_shown(json.dumps(reply))}")
    except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError) as error:
        result.problems.append(str(error) or "No reply came in time (--timeout-secs)")
    result.seconds = time.monotonic() - started
    return result


async def _fetch(session: aiohttp.ClientSession, url: str, case: Case) -> Any:
    """A stream reads as `{"events": [...]}`."""
    content = bytearray()
    async with session.request(
        "GET" if case.body is None else "POST", url + case.path, json=case.body
    ) as reply:
        async for piece in reply.content.iter_any():
            content += piece
            if len(content) > MAX_REPLY_BYTES:
                raise ValueError(f"The reply is over {MAX_REPLY_BYTES} bytes")
    if reply.status != case.status:
        raise ValueError(
            f"The status is {reply.status}, not {case.status}: {_shown(content.decode(errors='replace'))}"
        )
    if reply.content_type == "text/event-stream":
        data = (each for _, _, each in split_events(bytes(content)))
        events = [json.loads(each) for each in data if each and each != b"[DONE]"]
        if failure := next(filter(_is_failure, events), None):
            raise ValueError(f"The stream failed: {_shown(json.dumps(failure))}")
        return {"events": events}
    return json.loads(content) if "json" in reply.content_type else content.decode()


def _is_failure(event: Any) -> bool:
    return isinstance(event, dict) and bool(event.get("error") or event.get("type") in FAILURE_EVENTS)


def _shown(text: str) -> str:
    return text if len(text) <= SHOWN_CHARS else text[:SHOWN_CHARS] + "..."
