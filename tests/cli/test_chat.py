import io
import os
import select
import signal
import socket
import subprocess
import threading

import pytest

from herder.cli.chat_client import ChatError, api_root
from herder.cli.main import main
from tests.cli.commands import HERDER, PATIENCE, environment, run, until

DONE = b"data: [DONE]\n\n"


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def says(text):
    return [chunk(content=text), chunk("stop"), DONE]


@pytest.fixture
def chat(upstream, monkeypatch, capsys):
    def chat(reply, *argv, stdin=b"Hi"):
        upstream.replies.append(reply)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return main(["chat", upstream.url, *argv]), *capsys.readouterr()

    return chat


def test_a_piped_message_gets_the_answer_alone(upstream):
    upstream.replies.append([b": ping\r\n\r\n", chunk(reasoning_content="hm"), *says("Caf\xe9 [b]x[/b]")])
    argv = ("chat", upstream.url, "--system", "Be brief.", "--temperature", 0)
    done = run(*argv, stdin="a\r\nb\r\n".encode("utf-16"), HERDER_API_KEY="k", http_proxy=upstream.url)
    assert done == (0, "Caf\xe9 [b]x[/b]\n", "hm\n")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a\nb"}]
    body = {"model": "m", "messages": messages, "stream": True, "temperature": 0}
    assert upstream.requests == [("Bearer k", body)]


@pytest.mark.parametrize(("redirection", "cause"), [("<&-", "is empty"), (">/dev/full", "No space left")])
def test_a_closed_input_or_a_full_disk_ends_in_one_line(upstream, redirection, cause):
    upstream.replies.append(says("Hello"))
    shell = ("sh", "-c", f'"$@" {redirection}', "sh", *HERDER)
    status, _, errors = run("chat", upstream.url, command=shell, stdin=b"Hi")
    assert (status, cause in errors, errors.count("\n")) == (1, True, 1), errors


def test_model_text_cannot_drive_the_terminal(chat):
    reply = [chunk(reasoning="\x1b"), chunk(content="\x1b]0;title\x07\x9b2J\ta\r\nb\ud83d"), chunk("stop")]
    assert chat(reply) == (0, "\\x1b]0;title\\x07\\x9b2J\ta\nb\\ud83d\n", "\\x1b\n")


def test_a_reply_that_hit_the_limit_says_so(chat):
    assert chat([chunk("length", content="One"), DONE]) == (0, "One\n", "[cut off: the token limit]\n")


def test_a_server_that_does_not_stream(chat):
    body = {"choices": [{"message": {"content": "Whole"}, "finish_reason": "stop"}]}
    assert chat((200, body)) == (0, "Whole\n", "")


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ([], "the reply was cut off"),
        ([DONE], "the reply was cut off"),
        ([b'data: {"choi', None], "the reply was cut off"),
        ([{"error": {"message": "worker\ndied"}}, DONE], "the reply failed: worker died"),
        ([chunk("abort"), DONE], "the reply failed: it ended with abort"),
        ([b"data: <html>\n\n"], "the server sent no chat completion"),
    ],
)
def test_a_broken_stream_never_looks_finished(chat, ending, error):
    status, output, errors = chat([chunk(content="One"), *ending])
    assert (status, output) == (1, "One\n")
    assert errors.startswith(f"herder: {error}")


def test_a_silent_server(chat):
    resume = threading.Event()
    done = chat([resume, None], "--model", "m", "--timeout-secs", "0.05")
    resume.set()
    assert done == (1, "", "herder: the server was silent for 0.05 s\n")


def test_a_refusal_gives_the_servers_reason(chat):
    status, _, errors = chat((401, {"error": {"message": "Wrong key"}}))
    assert status == 1
    assert errors.endswith("answered 401: Wrong key; check --api-key\n")


def test_several_models_need_a_choice(upstream, chat):
    upstream.models = ["a", "b"]
    assert chat(says("B")) == (1, "", "herder: choose a model with --model: a, b\n")
    assert chat(says("B"), "--model", "b") == (0, "B\n", "")


def test_no_server(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["chat", f"127.0.0.1:{closed.getsockname()[1]}"]) == 1
    assert "Connection refused; is the server running?" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["h:1", "HTTP://h:1/", "http://h:1/v1/", "http://h:1/v1/chat/completions"])
def test_urls_as_people_paste_them(url):
    assert api_root(url) == "http://h:1/v1"


@pytest.mark.parametrize("url", ["grpc://h:1", "http://h:x", "http://[", "http://", "u:hunter2@h", "a..b"])
def test_bad_urls(url):
    with pytest.raises(ChatError, match=r"^URL must") as refusal:
        api_root(url)
    assert "hunter2" not in str(refusal.value)


def test_a_conversation_in_a_terminal(upstream):
    resume = threading.Event()
    upstream.replies += [
        [chunk(reasoning_content="hm"), *says("First")],
        [chunk(content="Partial"), resume, None],
        (503, {"error": "Busy"}),
        says("Third"),
        says("Fresh"),
    ]
    terminal, device = os.openpty()
    screen = bytearray()

    def enter(keys, awaited):
        def shown():
            if select.select([terminal], [], [], 0.1)[0]:
                screen.extend(os.read(terminal, 4096))
            return awaited in screen

        screen.clear()
        os.write(terminal, keys)
        until(shown, lambda: screen)

    streams = {"stdin": device, "stdout": device, "stderr": device}
    process = subprocess.Popen(
        [*HERDER, "chat", upstream.url], **streams, env=environment(TERM="xterm", NO_COLOR="")
    )
    try:
        enter(b"", b"> ")
        enter(b"one\n", b"> ")
        assert b"\x1b[2mhm\x1b[0m\r\nFirst" in screen
        enter(b"two\n", b"Partial")
        process.send_signal(signal.SIGINT)
        enter(b"", b"> ")
        enter(b"lost\n", b"> ")
        assert b"answered 503: Busy" in screen
        enter(b"three\n", b"> ")
        enter(b"/clear\n", b"> ")
        enter(b"four\n", b"> ")
        os.write(terminal, b"/quit\n")
        assert process.wait(PATIENCE) == 0
    finally:
        resume.set()
        process.kill()
        process.wait()
        os.close(terminal)
        os.close(device)
    sent = [[message["content"] for message in body["messages"]] for _, body in upstream.requests]
    assert sent[-2:] == [["one", "First", "two", "Partial", "three"], ["four"]]
