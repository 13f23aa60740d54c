"""The tests' event loops, which a test's time limit can interrupt."""

import asyncio

import pytest
import uvloop


class InterruptiblePolicy(uvloop.EventLoopPolicy):
    def new_event_loop(self):
        loop = super().new_event_loop()
        loop.set_exception_handler(_cancel_on_timeout)
        return loop


def _cancel_on_timeout(loop, context):
    """The time limit raises in a signal handler. uvloop would only log that, and go on waiting."""
    loop.default_exception_handler(context)
    if isinstance(context.get("exception"), pytest.fail.Exception):
        for task in asyncio.all_tasks(loop):
            task.cancel()
