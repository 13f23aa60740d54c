"""Failures as gRPC statuses."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc

from herder.core.errors import HerderError
from herder.wire.shm import TransferFailed
from herder.worker.cache_feed import FellBehind
from herder.worker.constraints import ConstraintFailed

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    409: grpc.StatusCode.ABORTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
MAX_DETAIL_BYTES = 1000
"""Details travel percent-encoded in a trailer, and clients drop calls whose trailers pass 8 KiB."""


@asynccontextmanager
async def reporting(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except HerderError as error:
        details = error.message.encode()[:MAX_DETAIL_BYTES].decode(errors="ignore")
        await context.abort(_code(error), details)


def _code(error: HerderError) -> grpc.StatusCode:
    if isinstance(error, ConstraintFailed | TransferFailed):
        return grpc.StatusCode.FAILED_PRECONDITION
    if isinstance(error, FellBehind):
        return grpc.StatusCode.DATA_LOSS
    return CODES.get(error.status, grpc.StatusCode.INTERNAL)
