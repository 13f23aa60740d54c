"""One rank's process: a whole worker, on a Unix socket, that holds a share of the experts."""

import asyncio
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec
import uvloop

from herder.core.errors import SetupError
from herder.worker.checkpoint import Checkpoint
from herder.worker.experts.ranks import Orders, Report
from herder.worker.rpc.listener import Listener

LONGEST_REPORT = 4096


class Reporter(logging.Handler):
    """The worker's own process writes the log, so that there is one, in one format."""

    def __init__(self) -> None:
        super().__init__()
        self._pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints is no report.

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Report("log", self.format(record)[-LONGEST_REPORT:], record.levelno))

    def send(self, report: Report) -> None:
        self._pipe.write(msgspec.json.encode(report) + b"\n")
        self._pipe.flush()


def main() -> None:
    orders = msgspec.json.decode(sys.stdin.buffer.readline(), type=Orders)
    threading.Thread(target=_end_with_worker, args=[orders.folder], daemon=True).start()
    reporter = Reporter()
    logging.getLogger().addHandler(reporter)
    logging.getLogger("herder").setLevel(orders.log_level)
    logging.captureWarnings(True)
    try:
        uvloop.run(_serve(orders, reporter.send))
    except SetupError as error:
        reporter.send(Report("failed", str(error)[:LONGEST_REPORT]))


async def _serve(orders: Orders, report: Callable[[Report], None]) -> None:
    from herder.worker.experts.peers import Peers
    from herder.worker.loading import load
    from herder.worker.rpc.services import serving

    peers = Peers(orders.rank, orders.bell, orders.other_bells)
    settings = peers.connect(Path(orders.folder, "rendezvous"), orders.settings)
    name, folder, on_hub = orders.model
    served = load(Checkpoint(name, Path(folder), on_hub), settings, peers)
    engine, listener = served.engine, Listener.at(Path(orders.folder, str(orders.rank)))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, engine.close)
    async with serving(listener, served):
        report(Report("ready", listener.url))
        await engine.closed.wait()
        report(
            Report("failed", f"Rank {orders.rank}: {engine.refusal}") if engine.crashed else Report("closed")
        )
        await asyncio.Future()


def _end_with_worker(folder: str) -> None:
    # The kernel closes the pipe however the worker's process ends.
    while os.read(sys.stdin.fileno(), 4096):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
