import json
import re
import resource
import signal
import socket
import threading
import time
import urllib.request

import pytest

from herder.cli.process import ECHO_SECS
from tests.cli.commands import FREE_PORTS, HERDER, PATIENCE, run, status_of, until

pytestmark = pytest.mark.slow

LISTENING = r"listening on (http://127\.0\.0\.1:\d+)"


@pytest.fixture
def mid_stream(start, upstream):
    """A gateway with one open stream, and the event that lets the worker finish it."""
    finish = threading.Event()
    chunks = [
        {"choices": [{"index": 0, "delta": {"content": "a"}, "finish_reason": r}]} for r in (None, "stop")
    ]
    upstream.replies.append([chunks[0], finish, chunks[1], b"data: [DONE]\n\n"])
    gateway = start("launch", *FREE_PORTS, "--worker-urls", upstream.url)
    url = gateway.expect(LISTENING)[1]
    until(lambda: status_of(f"{url}/readiness") == 200, lambda: gateway.output)
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": True})
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", body.encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=PATIENCE) as stream:
        yield gateway, url, stream, finish
        finish.set()


# The kernel would join two of a kind, so the signal that comes twice is played by one of each.
@pytest.mark.parametrize("numbers", [[signal.SIGTERM], [signal.SIGINT], [signal.SIGINT, signal.SIGTERM]])
def test_a_signal_lets_open_requests_finish(mid_stream, numbers):
    gateway, url, stream, finish = mid_stream
    for number in (signal.SIGSTOP, *numbers, signal.SIGCONT):
        gateway.signal(number)
    until(lambda: status_of(f"{url}/readiness") == 503, lambda: gateway.output)
    finish.set()
    assert stream.read().endswith(b"data: [DONE]\n\n")
    assert gateway.wait() == 0
    assert "Traceback" not in gateway.output


def test_a_second_signal_stops_at_once(mid_stream):
    gateway, url, _, finish = mid_stream
    gateway.signal(signal.SIGINT)
    until(lambda: status_of(f"{url}/readiness") == 503, lambda: gateway.output)
    time.sleep(2 * ECHO_SECS)
    gateway.signal(signal.SIGINT)
    assert gateway.process.wait(PATIENCE / 2) == 130
    assert not finish.is_set()
    assert "Traceback" not in gateway.output


def test_it_starts_without_torch_with_many_files_and_json_logs(start, tmp_path):
    limited = ("sh", "-c", 'ulimit -S -n 256 && exec "$@"', "sh", *HERDER)
    argv = ("launch", *FREE_PORTS, "--log-json", "--log-dir", tmp_path / "logs", "--kv-index", "chain")
    gateway = start(*argv, command=limited)
    assert status_of(gateway.expect(LISTENING)[1] + "/liveness") == 200
    assert gateway.process.rlimit(resource.RLIMIT_NOFILE)[0] > 256
    assert not [region for region in gateway.process.memory_maps() if "libtorch" in region.path]
    gateway.signal(signal.SIGTERM)
    assert gateway.wait() == 0
    entries = [json.loads(line) for line in gateway.output.splitlines()]
    assert [entry["level"] for entry in entries if "--kv-index" in entry["message"]] == ["WARN"]
    assert "".join(path.read_text() for path in sorted((tmp_path / "logs").iterdir())) == gateway.output


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, errors = run("launch", *FREE_PORTS, "--port", port)
    assert status == 1
    assert re.fullmatch(f"herder: .*{port}.*\n", errors)


def test_a_bad_worker_url_is_one_line():
    status, _, errors = run("launch", *FREE_PORTS, "--worker-urls", "htp://127.0.0.1:1")
    assert status == 1
    assert re.fullmatch("herder: .*htp.*\n", errors)
