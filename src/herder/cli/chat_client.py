"""A small blocking client of the OpenAI chat API, for `herder chat`."""

import contextlib
import http.client
import json
import re
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import IO, Any, Literal
from urllib.parse import urlsplit

from herder.core.errors import SetupError
from herder.settings.commands import ChatSettings

MAX_EVENT_BYTES = 16 * 2**20
_LONGEST_ERROR = 500
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class ChatError(SetupError):
    pass


@dataclass(frozen=True)
class Piece:
    kind: Literal["text", "reasoning", "finish"]
    text: str


def api_root(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        reachable = (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        reachable = False
    if not reachable or parts.scheme not in ("http", "https") or not re.fullmatch("[!-~]+", url):
        raise ChatError("URL must look like http://127.0.0.1:30000 or https://example.com/v1")
    if "@" in parts.netloc or parts.query:
        raise ChatError("URL must hold no password or query; pass a key with --api-key")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path if parts.path.strip('/') else '/v1'}"


class ChatClient:
    def __init__(self, settings: ChatSettings) -> None:
        if settings.api_key and not (settings.api_key.isascii() and settings.api_key.isprintable()):
            raise ChatError("the API key holds a character that a header cannot carry")
        self._settings = settings
        self.root = api_root(settings.url)
        direct = [urllib.request.ProxyHandler({})] if urlsplit(self.root).hostname in _LOOPBACK else []
        self._opener = urllib.request.build_opener(*direct)

    def models(self) -> list[str]:
        with self._open("/models") as response:
            body = response.read(MAX_EVENT_BYTES)
        try:
            return [str(model["id"]) for model in json.loads(body)["data"]]
        except (ValueError, LookupError, TypeError):
            raise ChatError(f"{self.root}/models gave no list of models; check the URL") from None

    def reply(self, model: str, messages: list[dict[str, str]]) -> Generator[Piece, None, None]:
        """Raises `ChatError` unless the stream says why it finished. Closing it drops the connection."""
        sampling = {"temperature": self._settings.temperature, "max_tokens": self._settings.max_tokens}
        request = {"model": model, "messages": messages, "stream": True}
        request |= {name: value for name, value in sampling.items() if value is not None}
        finished = False
        with self._open("/chat/completions", request) as response:
            streamed = response.headers.get_content_type() != "application/json"
            for data in _events(response) if streamed else [response.read(MAX_EVENT_BYTES)]:
                if data == b"[DONE]":
                    break
                for piece in _pieces(data):
                    if piece.kind == "finish" and piece.text in ("abort", "error"):
                        raise ChatError(f"the reply failed: it ended with {piece.text}")
                    finished = finished or piece.kind == "finish"
                    yield piece
        if not finished:
            raise ChatError("the reply was cut off: the stream ended before the model had finished")

    @contextlib.contextmanager
    def _open(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.root + path, data, {"Content-Type": "application/json"})
        if self._settings.api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._settings.api_key}")
        try:
            try:
                response = self._opener.open(request, timeout=self._settings.timeout_secs)
            except urllib.error.HTTPError as error:
                with error:
                    message = _error_message(error.read(MAX_EVENT_BYTES)) or error.reason
                hint = "; check --api-key" if error.code == 401 else ""
                raise ChatError(f"{self.root}{path} answered {error.code}: {message}{hint}") from None
            with response:
                yield response
        except urllib.error.URLError as error:
            reason = getattr(error.reason, "strerror", None) or error.reason
            raise ChatError(f"cannot reach {self.root}: {reason}; is the server running?") from None
        except TimeoutError:
            raise ChatError(f"the server was silent for {self._settings.timeout_secs:g} s") from None
        except http.client.BadStatusLine:
            raise ChatError(f"{self.root} gave no HTTP answer; is it a gRPC worker's port?") from None
        except (OSError, http.client.HTTPException):
            raise ChatError("the reply was cut off: the connection was lost") from None


def _events(stream: IO[bytes]) -> Iterator[bytes]:
    """The data of each server-sent event."""
    data = b""
    while line := stream.readline(MAX_EVENT_BYTES + 1):
        if len(line) + len(data) > MAX_EVENT_BYTES:
            raise ChatError(f"the server sent an event of more than {MAX_EVENT_BYTES // 2**20} MiB")
        if line.startswith(b"data:"):
            data += line[5:]
        elif not line.strip() and data.strip():
            yield data.strip()
            data = b""


def _pieces(data: bytes) -> list[Piece]:
    try:
        chunk = json.loads(data)
        if chunk.get("error") or chunk.get("object") == "error":
            raise ChatError(f"the reply failed: {_error_message(data)}")
        choice = (chunk.get("choices") or [{}])[0]
        delta: Any = choice.get("delta") or choice.get("message") or {}
        pieces = [
            Piece("reasoning", delta.get("reasoning_content") or delta.get("reasoning")),
            Piece("text", delta.get("content") or delta.get("refusal")),
            Piece("finish", choice.get("finish_reason")),
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ChatError(f"the server sent no chat completion, but {data[:80]!r}") from None
    return [Piece(piece.kind, str(piece.text)) for piece in pieces if piece.text]


def _error_message(body: bytes) -> str:
    found: Any = body.decode(errors="replace")
    with contextlib.suppress(ValueError):
        found = json.loads(found)
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return str(found).strip()[:_LONGEST_ERROR]
