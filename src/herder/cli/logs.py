"""Log set-up. A thread does the writing, so a full pipe or a slow disk never stalls the event loop."""

import contextlib
import json
import logging
import os
import queue
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from herder.cli.terminal import escaped
from herder.core.errors import SetupError
from herder.core.paths import user_path
from herder.settings.gateway import LogSettings
from herder.settings.unused import COMMAND_LOG

QUEUED_LINES = 4096
LONGEST_MESSAGE = 16384
_FLUSH_SECS = 2
_STDERR = 2
_STANDARD_FIELDS = frozenset([*vars(logging.makeLogRecord({})), "message", "asctime"])


@contextlib.contextmanager
def logging_to(settings: LogSettings, stem: str = "herder", warnings: Sequence[str] = ()) -> Iterator[None]:
    """Logs to standard error, and to `STEM.DATE.log` in the log folder, for the length of the scope.

    `warnings` arose while the settings were read, before the log's format was known.
    """
    files = DailyFiles(user_path(settings.log_dir), stem) if settings.log_dir else None
    writers: list[Callable[[bytes], None]] = [_write_to_stderr, *([files.write] if files else [])]
    handlers = [BackgroundHandler(write) for write in writers]
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    root, own = logging.getLogger(), logging.getLogger("herder")
    levels_before = {each: each.level for each in (root, own)}
    # Libraries log each request and header below WARNING, keys included.
    root.setLevel(max(level, logging.WARNING))
    own.setLevel(level)
    logging.captureWarnings(True)
    for handler in handlers:
        handler.setFormatter(JsonFormatter() if settings.log_json else PlainFormatter())
        handler.name = COMMAND_LOG
        root.addHandler(handler)
    for warning in warnings:
        logging.getLogger("herder.settings").warning(warning)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        for logger, before in levels_before.items():
            logger.setLevel(before)
        for handler in handlers:
            root.removeHandler(handler)
            handler.close()
        if files:
            files.close()


class PlainFormatter(logging.Formatter):
    """Only a record's first line starts at the margin, so no message can pass for another record."""

    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in _extra_fields(record).items())
        line = escaped(f"{_time(record)} {_level(record):5} {record.name}: {_message(record)}{fields}")
        if record.exc_info:
            line += "\n" + textwrap.indent(escaped(self.formatException(record.exc_info), keep="\n"), "    ")
        return line


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "timestamp": _time(record),
            "level": _level(record),
            "target": record.name,
            "message": _message(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        extra = {name: value for name, value in _extra_fields(record).items() if name not in entry}
        return json.dumps(entry | extra, default=str)


class BackgroundHandler(logging.Handler):
    """Drops lines while its queue is full, and then says how many."""

    def __init__(self, write: Callable[[bytes], None], capacity: int = QUEUED_LINES) -> None:
        super().__init__()
        self._write = write
        self._lines: queue.Queue[str | None] = queue.Queue(capacity)
        self._dropped = 0
        self._stopping = False
        self._writer = threading.Thread(target=self._drain, name="log-writer", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._report_dropped()
            self._lines.put_nowait(self.format(record))
        except queue.Full:
            self._dropped += 1
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        if not self._stopping:
            self._stopping = True
            with contextlib.suppress(queue.Full):
                self._report_dropped(_FLUSH_SECS)
                self._lines.put(None, timeout=_FLUSH_SECS)
                self._writer.join(_FLUSH_SECS)
        super().close()

    def _report_dropped(self, timeout: float = 0) -> None:
        if self._dropped:
            text = f"dropped {self._dropped} log lines, which came faster than they could be written"
            notice = logging.LogRecord(__name__, logging.WARNING, __file__, 0, text, None, None)
            self._lines.put(self.format(notice), timeout=timeout)
            self._dropped = 0

    def _drain(self) -> None:
        while (line := self._lines.get()) is not None:
            # A full disk or a closed pipe loses the line, not the process.
            with contextlib.suppress(OSError, ValueError):
                self._write(line.encode() + b"\n")


class DailyFiles:
    """Appends whole lines to a file named for the UTC day, which several processes may share."""

    def __init__(
        self, folder: Path, stem: str, now: Callable[[], datetime] = lambda: datetime.now(UTC)
    ) -> None:
        self._path: Callable[[], Path] = lambda: folder / f"{stem}.{now():%Y-%m-%d}.log"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file: BinaryIO = self._path().open("ab", buffering=0)
        except OSError as error:
            raise SetupError(f"--log-dir: cannot write to {folder}: {error.strerror}") from None

    def write(self, line: bytes) -> None:
        if str(path := self._path()) != self._file.name:
            previous, self._file = self._file, path.open("ab", buffering=0)
            previous.close()
        self._file.write(line)

    def close(self) -> None:
        self._file.close()


def _write_to_stderr(line: bytes) -> None:
    # Not through sys.stderr: a thread stuck in it would hold a lock that Python needs to exit.
    while line:
        line = line[os.write(_STDERR, line) :]


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _level(record: logging.LogRecord) -> str:
    return "WARN" if record.levelno == logging.WARNING else record.levelname


def _message(record: logging.LogRecord) -> str:
    message = record.getMessage()
    return message if len(message) <= LONGEST_MESSAGE else message[:LONGEST_MESSAGE] + "..."


def _extra_fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
