"""Calls plugins, so that whatever goes wrong in one fails only the request at hand."""

import asyncio
import contextlib
import logging
import math
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence

import msgspec

from herder.api.json_body import decode_reply, decode_request
from herder.core.call import Call
from herder.core.errors import HerderError, SetupError
from herder.plugins.interface import Answer, Caller, Json, Plugin, Refused, WorkerState
from herder.routing.policy import Candidates, Placement

log = logging.getLogger(__name__)

HOOK_SECS = 10.0
_OBJECT = msgspec.json.Decoder(Json)
_OPENS_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")


class Hooks:
    def __init__(self, plugins: Mapping[str, Plugin]) -> None:
        def having(method: str) -> dict[str, Plugin]:
            usual = getattr(Plugin, method)
            return {name: one for name, one in plugins.items() if getattr(type(one), method) is not usual}

        self.on_request, self.on_response = having("on_request"), having("on_response")
        self.on_store, self._scoring = having("on_store"), having("score")

    def require_scorer(self) -> None:
        if len(self._scoring) != 1:
            raise SetupError("The policy `plugin` needs exactly one of --plugins to have a `score` method")

    def score(self, placement: Placement, candidates: Candidates) -> Sequence[float]:
        ((name, plugin),) = self._scoring.items()
        workers = [
            WorkerState(
                id=one.worker.id,
                model=placement.model,
                labels=one.worker.info.labels | one.worker.spec.labels,
                load=one.worker.load,
                uncached_tokens=round(placement.tokens - one.cached * placement.scale),
            )
            for one in candidates
        ]
        with _contained(name, placement.call):
            scores = [float(score) for score in plugin.score(_caller(placement.call), workers)]
            if len(scores) != len(workers) or any(map(math.isnan, scores)):
                raise ValueError("score must give one number for each worker")
            return scores

    async def request(self, call: Call, body: bytes) -> bytes:
        """Gives the same object if nothing was replaced."""
        return await _through(self.on_request, call, body, lambda one, who, json: one.on_request(who, json))

    async def store(self, call: Call, record: bytes) -> bytes:
        return await _through(self.on_store, call, record, lambda one, who, json: one.on_store(who, json))

    async def response(self, call: Call, status: int, body: bytes) -> bytes:
        tokens = {"input_tokens": call.usage.prompt_tokens, "output_tokens": call.usage.completion_tokens}
        for name, plugin in self.on_response.items():
            json = decode_reply(body, _OBJECT) if _OPENS_OBJECT.match(body) else None
            with _contained(name, call):
                answer = Answer(status=status, body=json, **tokens)
                result = await _in_time(plugin.on_response(_caller(call), answer))
                if json is not None and result is not None:
                    body = msgspec.json.encode(dict(result))
        return body


async def _through(
    plugins: Mapping[str, Plugin],
    call: Call,
    data: bytes,
    hook: Callable[[Plugin, Caller, Json], Awaitable[Json | None]],
) -> bytes:
    for name, plugin in plugins.items():
        if (json := _parsed(data)) is None:
            break
        with _contained(name, call):
            if (result := await _in_time(hook(plugin, _caller(call), json))) is not None:
                data = msgspec.json.encode(dict(result))
    return data


def _parsed(data: bytes) -> Json | None:
    """What starts as an object and cannot be read is refused, so that nothing gets past a hook."""
    return decode_request(data, _OBJECT) if _OPENS_OBJECT.match(data) else None


async def _in_time(hook: Awaitable[Json | None]) -> Json | None:
    async with asyncio.timeout(HOOK_SECS):
        return await hook


def _caller(call: Call) -> Caller:
    return Caller(request_id=call.id, tenant=call.account, endpoint=call.endpoint, headers=call.headers)


@contextlib.contextmanager
def _contained(name: str, call: Call) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise HerderError(str(refusal), status=refusal.status, code="refused_by_plugin") from None
    except Exception:
        log.exception("The plugin %s failed", name, extra=call.logged)
        raise HerderError(f"The plugin {name} failed; the log has the details", code="plugin_error") from None
