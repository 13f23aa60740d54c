"""`herder serve` starts real vLLM."""

import signal

import openai
import pytest

from tests.cli.commands import FREE_PORTS, until_gone
from tests.interop import peers
from tests.interop.scenarios import ANSWER, GREEDY, MODEL

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]


@pytest.mark.parametrize(("mode", "ending"), [("grpc", signal.SIGKILL), ("zmq", signal.SIGTERM)])
def test_vllm_answers_on_loopback_and_ends_with_its_parent(start, smollm, monkeypatch, mode, ending):
    for name, value in peers.ON_LOOPBACK_AND_SMALL.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    server = start(
        *("serve", smollm, *FREE_PORTS, "--served-model-name", MODEL, "--backend", "vllm"),
        *("--connection-mode", mode, "--engine-python", peers.peer("HERDER_VLLM")),
        *("--max-model-len", 2048, *peers.VLLM_FLAGS),
    )
    url = server.expect(rf"Serving {MODEL} at (\S+)\n", patience=peers.START_SECONDS)[1]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client:
        assert client.chat.completions.create(**GREEDY).choices[0].message.content == ANSWER

    processes = server.process.children(recursive=True)
    sockets = [each for process in [server.process, *processes] for each in process.net_connections()]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"} == {
        "127.0.0.1"
    }
    server.signal(ending)
    assert server.wait() == (0 if ending == signal.SIGTERM else -ending)
    until_gone(*(process.pid for process in processes))
