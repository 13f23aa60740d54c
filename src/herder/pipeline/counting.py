"""Prompt lengths from workers that render their own prompts."""

from typing import cast

import msgspec

from herder.api.patch import patch_body
from herder.api.upstream.counting import MESSAGES_PATH, count_call, read_count
from herder.core.capabilities import EngineInfo
from herder.core.errors import Fault, HerderError, Unsupported, WorkerError
from herder.engines.base import Posts
from herder.engines.failures import http_refusal
from herder.engines.http.engine import ABSENT
from herder.fleet.worker import Worker
from herder.net.http1 import WholeReply
from herder.pipeline.run import Run
from herder.pipeline.translate import for_unknown_template

WORKERS_ASKED = 3


async def ask_length(run: Run, messages_body: bytes | None) -> int | None:
    """None if the gateway must count for itself. No lease is taken, since nothing is computed or cached.

    `messages_body` is the client's own, for a worker that speaks that dialect.
    """

    def objection(info: EngineInfo) -> HerderError | None:
        if info.capabilities.counts_tokens:
            return None
        message = f"The provider of the model {run.request.model!r} cannot count tokens"
        return Unsupported(f"{message}, and the gateway has no tokenizer for it (--tokenizer-path)")

    failure = run.pool.objection(objection)
    for worker in () if failure else run.pool.candidates(objection)[:WORKERS_ASKED]:
        try:
            return await _ask(run, worker, messages_body)
        except WorkerError as error:
            if error.fault is Fault.CLIENT and error.status not in ABSENT:
                raise
            failure = error
    if failure and all(worker.info.capabilities.hosted for worker in run.pool.members):
        raise failure
    return None


async def _ask(run: Run, worker: Worker, messages_body: bytes | None) -> int:
    can, model = worker.info.capabilities, {"model": run.name_on(worker)}
    if messages_body and "messages" in can.dialects:
        path, body = MESSAGES_PATH, patch_body(messages_body, model)
    else:
        path, fields = count_call(for_unknown_template(run.request), can)
        body = msgspec.json.encode(model | fields)
    member, reply = run.pool.members[worker], WholeReply()
    await cast(Posts, member.engine).post(path, body, reply, run.call)
    if reply.status >= 300:
        raise member.secrets.hide_in(http_refusal(reply.status, bytes(reply.content)))
    return read_count(bytes(reply.content))
