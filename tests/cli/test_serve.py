import json
import re
import signal
import socket

import pytest

from tests.cli.commands import FREE_PORTS, alive, run, status_of, until, worker_ports

pytestmark = pytest.mark.slow

SMALL = (*FREE_PORTS, "--threads", 1)


def try_the_example(server, **variables):
    curl = server.expect(r"  (curl .*?)\n\n")[1]
    status, output, errors = run("-c", curl, command=("sh",), **variables)
    assert status == 0, errors
    return json.loads(output)


def test_a_model_is_served_through_a_crash_until_ctrl_c(start, smollm):
    server = start(
        "serve", smollm, *SMALL, *worker_ports(), "--served-model-name", "it's", "--api-key", "hunter2"
    )
    url = server.expect(r"Serving it's at (\S+)\n")[1]
    assert try_the_example(server, HERDER_API_KEY="hunter2")["choices"][0]["message"]["content"]

    (worker,) = server.process.children()
    assert "hunter2" not in server.output + " ".join(worker.cmdline())
    worker.kill()
    server.expect(r"was killed .*; restarting it.* is back")
    until(lambda: status_of(f"{url}/readiness") == 200, lambda: server.output)
    argv = ("chat", url, "--api-key", "hunter2", "--temperature", 0, "--max-tokens", 12)
    status, answer, errors = run(*argv, stdin=b"What is the capital of France?")
    assert (status, "Paris" in answer) == (0, True), errors

    processes = server.process.children(recursive=True)
    server.signal(signal.SIGINT)
    assert server.wait() == 0
    assert processes
    assert not any(map(alive, processes))
    assert "Traceback" not in server.output


def test_two_embedding_workers_die_with_a_killed_parent(start, minilm):
    server = start("serve", minilm, *SMALL, "--data-parallel-size", 2, "--log-json")
    assert len(try_the_example(server)["data"][0]["embedding"]) == 384
    log = [json.loads(line) for line in server.output.partition("\n\nServing")[0].splitlines()]
    assert {"herder.cli.serve", "herder.worker.serve"} <= {entry["target"] for entry in log}
    workers = server.process.children()
    assert len(workers) == 2
    server.process.kill()
    until(lambda: not any(map(alive, workers)))


def test_sigterm_while_loading_leaves_nothing_behind(start, smollm):
    server = start("serve", smollm, *SMALL)
    workers = until(server.process.children, lambda: server.output)
    server.signal(signal.SIGTERM)
    assert server.wait() == 0
    assert not any(map(alive, workers))
    assert "Traceback" not in server.output


def test_a_port_in_use_fails_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, errors = run("serve", tmp_path, *SMALL, "--port", port)
    assert status == 1
    assert re.fullmatch(f"herder: .*{port}.*\n", errors)


def test_a_model_that_cannot_load_ends_in_one_line(tmp_path):
    status, _, errors = run("serve", tmp_path, *SMALL, *worker_ports(2), "--dp-size", 2)
    assert status == 1
    assert errors.splitlines()[-1].startswith(f"herder: {tmp_path} ")
    assert errors.count("config.json") == 1
    assert "Traceback" not in errors


def test_a_template_that_the_gateway_cannot_read_ends_it(smollm, tmp_path):
    for file in smollm.iterdir():
        if file.name != "chat_template.jinja":
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "chat_template.jinja").write_text("{% if %}")
    status, _, errors = run("serve", tmp_path, *SMALL, *worker_ports())
    assert status == 1
    assert re.match(r"herder: No usable tokenizer and template .* not valid Jinja", errors.splitlines()[-1])
    assert "Traceback" not in errors
