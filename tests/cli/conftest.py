import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.cli import stand_in
from tests.cli.commands import PATIENCE


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/v1/models":
            self.answer(200, {"object": "list", "data": [{"id": model} for model in self.server.models]})
        else:
            self.answer(200 if self.path == "/health" else 404, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.headers.get("Authorization"), body))
        script = self.server.replies.pop(0)
        if isinstance(script, tuple):
            self.answer(*script)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for step in [*script, b""]:
            if step is None:
                self.close_connection = True
                return
            if isinstance(step, threading.Event):
                step.wait(PATIENCE)
            else:
                data = step if isinstance(step, bytes) else f"data: {json.dumps(step)}\n\n".encode()
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def answer(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def upstream():
    """An OpenAI-like server. Each reply is `(status, body)`, or a list of steps to stream: a chunk,
    raw bytes, an event to wait for, or None to drop the connection."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.replies, server.requests = ["m"], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def engine_starts(tmp_path, monkeypatch):
    """Installs stand-ins for other engines, and gives a function that lists their starts."""
    stand_in.install(tmp_path / "engines")
    (starts := tmp_path / "starts.jsonl").touch()
    monkeypatch.setenv("STAND_IN_STARTS", str(starts))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'engines'}{os.pathsep}{Path(__file__).parents[2]}")
    return lambda: [json.loads(line) for line in starts.read_text().split("\n")[:-1]]
