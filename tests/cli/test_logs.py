import json
import logging
import threading
from datetime import UTC, datetime

import pytest

from herder.cli.logs import BackgroundHandler, DailyFiles, logging_to
from herder.core.errors import SetupError
from herder.settings.gateway import LogSettings

log = logging.getLogger("herder.example")
FORGED = "a\n2026-01-01T00:00:00.000Z ERROR herder: forged\r\x1b[2J\u2028\x85\ud800"


def logged(folder):
    (path,) = folder.iterdir()
    return path.read_text().splitlines()


def test_no_message_or_exception_can_forge_a_line(tmp_path):
    with logging_to(LogSettings(log_dir=str(tmp_path))):
        log.error("model %s", FORGED, exc_info=ValueError(FORGED), extra={"request_id": FORGED})
    first, *rest = logged(tmp_path)
    assert r"ERROR herder.example: model a\n2026-01-01T00:00:00.000Z ERROR herder: forged\r\x1b[2J" in first
    assert rest
    assert all(line.startswith("    ") and line.isprintable() for line in rest)


def test_json_lines_hold_the_message_as_it_was(tmp_path, capfd):
    settings = LogSettings(log_dir=str(tmp_path / "a" / "b"), log_json=True, log_level="warn")
    with logging_to(settings, warnings=["100% early"]):
        log.info("too quiet")
        log.warning(FORGED, extra={"request_id": "r1", "level": "forged"})
    early, entry = map(json.loads, logged(tmp_path / "a" / "b"))
    assert early["message"] == "100% early"
    assert datetime.fromisoformat(entry.pop("timestamp")).tzinfo == UTC
    assert entry == {"level": "WARN", "target": "herder.example", "message": FORGED, "request_id": "r1"}
    assert capfd.readouterr().err.splitlines() == logged(tmp_path / "a" / "b")


def test_debug_leaves_out_the_libraries_wire_logs(tmp_path):
    with logging_to(LogSettings(log_dir=str(tmp_path), log_level="debug")):
        logging.getLogger("hpack").debug("authorization: hunter2")
        log.debug("ours")
    assert [line.split()[-1] for line in logged(tmp_path)] == ["ours"]


def test_a_stuck_writer_blocks_nobody_and_the_loss_is_counted():
    written, entered, released = [], threading.Event(), threading.Event()

    def write(line):
        entered.set()
        released.wait(60)
        written.append(line.decode())

    handler = BackgroundHandler(write, capacity=3)
    for number in range(100):
        handler.handle(logging.makeLogRecord({"msg": str(number)}))
        entered.wait(60)
    assert not written
    released.set()
    handler.close()
    assert written[:4] == ["0\n", "1\n", "2\n", "3\n"]
    assert written[4].startswith("dropped 96 log lines")


def test_each_day_has_its_own_file(tmp_path):
    day = 1
    files = DailyFiles(tmp_path, "herder", lambda: datetime(2026, 1, day, tzinfo=UTC))
    files.write(b"a\n")
    day = 2
    files.write(b"b\n")
    files.close()
    texts = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert texts == {"herder.2026-01-01.log": "a\n", "herder.2026-01-02.log": "b\n"}


def test_a_log_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"--log-dir: cannot write to .*file"):
        DailyFiles(tmp_path / "file", "herder")
