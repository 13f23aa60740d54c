"""`herder chat`: a streaming terminal client."""

import contextlib
import json
import os
import sys
from typing import TextIO

from herder.cli.chat_client import ChatClient, ChatError, Piece
from herder.cli.terminal import escaped, one_line
from herder.settings.commands import ChatSettings
from herder.settings.parse import parse_settings

DESCRIPTION = """\
Chats with any OpenAI-compatible server. Piped input is sent as one message, and only the answer goes
to standard output.

  herder chat
  echo "Why is the sky blue?" | herder chat http://gpu1:8000 --system "Answer in one line." """

KEYS = "Ctrl-C stops a reply, /clear forgets the conversation, /quit or Ctrl-D leaves."
_WHOLE_REPLY = ("stop", "eos", "end_turn")
_MODELS_SHOWN = 20


def main(argv: list[str]) -> int:
    settings = parse_settings(
        ChatSettings, argv, prog="herder chat", description=DESCRIPTION, positional=("url",)
    )
    client = ChatClient(settings)
    conversation = Conversation(client, settings.model or _only_model(client), settings.system)
    if sys.stdin and sys.stdin.isatty():
        _converse(conversation)
    else:
        conversation.ask(_piped_message())
    return 0


class Conversation:
    def __init__(self, client: ChatClient, model: str, system: str | None) -> None:
        self.client = client
        self.model = model
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, text: str) -> None:
        """Shows the reply as it comes. A failed turn is forgotten; a stopped one keeps what was shown."""
        question = {"role": "user", "content": text}
        with contextlib.closing(Display()) as display:
            reply = self.client.reply(self.model, [*self._opening, *self._turns, question])
            try:
                with contextlib.closing(reply):
                    for piece in reply:
                        display.show(piece)
            except KeyboardInterrupt:
                if display.answer:
                    self._turns += [question, {"role": "assistant", "content": display.answer}]
                raise
            self._turns += [question, {"role": "assistant", "content": display.answer}]


class Display:
    """One reply. Reasoning is dimmed, and goes to standard error so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self.answer = ""
        self._unfinished_line: TextIO | None = None

    def show(self, piece: Piece) -> None:
        if piece.kind == "finish":
            self.close()
            if piece.text not in _WHOLE_REPLY:
                _note("[cut off: the token limit]" if piece.text == "length" else f"[ended: {piece.text}]")
            return
        stream = sys.stdout if piece.kind == "text" else sys.stderr
        if stream is not self._unfinished_line:
            self.close()
        if piece.kind == "text":
            self.answer += piece.text
        text = escaped(piece.text.replace("\r", ""), keep="\n\t")
        self._unfinished_line = None if text.endswith("\n") else stream
        _write(stream, text, dim=piece.kind == "reasoning")

    def close(self) -> None:
        if self._unfinished_line is not None:
            _write(self._unfinished_line, "\n")
            self._unfinished_line = None


def _converse(conversation: Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines make one message.
    _note(f"{conversation.model} at {conversation.client.root}")
    _note(KEYS)
    while True:
        try:
            text = input("\n> ").strip()
            if text in ("/quit", "/exit"):
                return
            if text == "/clear":
                conversation.clear()
                _note("[conversation cleared]")
            elif text == "/help":
                _note(KEYS)
            elif text:
                conversation.ask(text)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            _note("[stopped; Ctrl-D leaves]")
        except ChatError as error:
            _write(sys.stderr, f"error: {one_line(str(error))}\n")


def _only_model(client: ChatClient) -> str:
    models = client.models()
    if not models:
        raise ChatError(f"{client.root} serves no model yet")
    if len(models) > 1:
        more = ", ..." if len(models) > _MODELS_SHOWN else ""
        raise ChatError(f"choose a model with --model: {', '.join(models[:_MODELS_SHOWN])}{more}")
    return models[0]


def _piped_message() -> str:
    data = sys.stdin.buffer.read() if sys.stdin else b""
    try:
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").strip()
    except UnicodeDecodeError:
        raise ChatError("standard input is not UTF-8 or UTF-16 text") from None
    if not text:
        raise ChatError("standard input is empty; pipe a message in, or run the command in a terminal")
    return text


def _note(text: str) -> None:
    _write(sys.stderr, one_line(text) + "\n", dim=True)


def _write(stream: TextIO, text: str, *, dim: bool = False) -> None:
    if dim and stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        text = f"\x1b[2m{text}\x1b[0m"
    stream.write(text)
    stream.flush()
