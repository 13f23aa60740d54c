import signal
import socket

import pytest

from tests.cli.commands import run

pytestmark = pytest.mark.slow


def test_a_worker_says_where_it_listens_and_stops_quietly(start, smollm):
    worker = start("worker", smollm, "--host", "127.0.0.1", "--port", 0, "--threads", 1)
    port = int(worker.expect(r"Worker ready at grpc://127\.0\.0\.1:(\d+)\n")[1])
    socket.create_connection(("127.0.0.1", port)).close()

    status, _, errors = run("worker", smollm, "--port", port)
    assert status == 1
    assert errors.count("\n") == 1
    assert str(port) in errors

    worker.signal(signal.SIGINT)
    assert worker.wait() == 0
    assert "Traceback" not in worker.output


def test_a_folder_that_holds_no_model_is_one_line(tmp_path):
    status, _, errors = run("worker", tmp_path, "--port", 0)
    assert status == 1
    assert errors.startswith(f"herder: {tmp_path} ")
    assert errors.count("\n") == 1
