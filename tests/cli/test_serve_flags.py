"""From a command line to those of the workers, and to the gateway's settings."""

import json
import shlex
from pathlib import Path

import pytest

from herder.cli.builtin_workers import worker_settings
from herder.cli.deployment import gateway_settings
from herder.cli.engine_workers import engine_programs
from herder.cli.seats import loopback_variables, reserved_seats
from herder.cli.serve_flags import read_serve_settings
from herder.core.errors import SetupError
from herder.engines.launchers.base import Seat
from herder.engines.launchers.registry import launcher_for

# The protocol's own example: this path has the handshake port 28288.
SEAT = Seat(role="regular", host="127.0.0.1", port=7000, spare_port=7001, sockets=Path("/run/gw/engine-0"))
HANDSHAKE = "--data-parallel-address 127.0.0.1 --data-parallel-rpc-port 28288"
LISTENING = "--host 127.0.0.1 --port 7000"
TOKENSPEED = (
    f"--model m {LISTENING} --dist-init-addr 127.0.0.1:7001 --grammar-backend xgrammar "
    "--enable-output-logprobs"
)


def read(line, **environ):
    return read_serve_settings(shlex.split(line), pytest.fail, environ)


def command(line):
    return shlex.join(launcher_for(read(line)).invocation(SEAT).words)


@pytest.mark.parametrize(
    ("backend", "mode", "expected"),
    [
        ("vllm", "http", f"vllm.entrypoints.cli.main serve m {LISTENING} --enable-prompt-tokens-details"),
        (
            "vllm",
            "zmq",
            f"vllm.entrypoints.cli.main serve m --headless --data-parallel-size-local 1 {HANDSHAKE}",
        ),
        ("sglang", "grpc", f"sglang.launch_server --model-path m {LISTENING} --grpc-mode"),
        ("sglang", "http", f"sglang.launch_server --model-path m {LISTENING} --enable-cache-report"),
        ("tokenspeed", "grpc", f"smg_grpc_servicer.tokenspeed {TOKENSPEED}"),
        (
            "tokenspeed",
            "zmq",
            f"tokenspeed.cli serve --headless --zmq-engine-index 0 {HANDSHAKE} {TOKENSPEED}",
        ),
    ],
)
def test_each_engine_s_command(backend, mode, expected):
    assert command(f"m --backend {backend} --connection-mode {mode}") == f"{expected} --served-model-name m"


def test_vllm_publishes_kv_events_on_a_private_socket_unless_told_otherwise():
    words = shlex.split(command("m --backend vllm"))
    assert json.loads(words[words.index("--kv-events-config") + 1])["endpoint"] == "ipc:///run/gw/engine-0-kv"
    assert "ipc://" not in command("m --backend vllm --kv_events_config.publisher null")


@pytest.mark.parametrize(
    ("line", "passed"),
    [
        (
            "--model m --dtype half --port 1 --enforce-eager --router-policy random",
            "--dtype half --enforce-eager",
        ),
        ("--model-path=m --seed -1 -tp 2 --log-json", "--seed -1 -tp 2"),
        ("m --lora-modules a=1 b=2 --enable-token-usage-details", "--lora-modules a=1 b=2"),
        ("--log-json m --block-size 32 --router-block-size 16", "--block-size 32"),
        ("m --dp-size 2 -- --data-parallel-size 4 --config c.yaml", "--data-parallel-size 4 --config c.yaml"),
        ("m --chat-template t.jinja --worker-startup-timeout 5", ""),
        ("m --connection-mode HTTP --chat-template t.jinja", "--chat-template t.jinja"),
        ("""m --hf-overrides '{"a": "$(b) c"}'""", """--hf-overrides '{"a": "$(b) c"}'"""),
    ],
)
def test_the_engine_gets_the_flags_that_are_not_the_gateway_s(line, passed):
    settings = read(f"--backend vllm {line}")
    assert (settings.model_path, shlex.join(settings.engine_args)) == ("m", passed)


def test_a_file_or_a_variable_can_choose_the_engine(tmp_path):
    (tmp_path / "c.yaml").write_text("backend: sglang\nmodel: m\nengine_args: [--tp, 2]\n")
    assert read(f"--config {tmp_path}/c.yaml --dtype half").engine_args == ("--tp", "2", "--dtype", "half")
    assert read("m --dtype half", HERDER_BACKEND="vllm").engine_args == ("--dtype", "half")
    with pytest.raises(SetupError, match="dtype is a setting of the built-in engine"):
        read("m --backend vllm", HERDER_DTYPE="float16")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --connection-mode zmq", "needs --backend"),
        ("m --engine-python /usr", "--engine-python needs --backend"),
        ("m --tensor-parallel-size 2", "is not supported"),
        ("m --backend openai", "is a provider"),
        ("m --backend sglang --connection-mode zmq", "takes --connection-mode grpc or http, not zmq"),
        ("m --backend sglang --topology pd", "cannot start SGLang"),
        ("m --backend vllm --topology epd", "cannot start vLLM"),
        ("m --backend vllm -- --host 0.0.0.0", "--host is set by herder serve"),
        ("m --backend vllm --connection-mode zmq --revision v2", "--revision needs --tokenizer-path"),
        ("m --backend vllm --router-polcy random", "did you mean --router-policy"),
    ],
)
def test_what_cannot_work_is_refused(line, message):
    with pytest.raises(SetupError, match=message):
        read(line)


@pytest.mark.parametrize(
    ("python", "message"),
    [("/no/python", "there is no program /no/python"), ("false", "does not run as a Python interpreter")],
)
def test_a_wrong_environment_is_named(python, message):
    settings = read(f"m --backend vllm --engine-python {python}")
    with pytest.raises(SetupError, match=message):
        engine_programs(settings, launcher_for(settings), [SEAT], fleet=None)


def test_a_topology_gives_each_role_its_workers(tmp_path):
    settings = read("m --topology epd --dp-size 2 --threads 3")
    with reserved_seats(settings, tmp_path) as seats:
        gateway = gateway_settings(settings, None, seats)
    workers = [worker_settings(settings, seat) for seat in seats]
    for role in ("encode", "prefill", "decode"):
        urls = tuple(f"grpc://127.0.0.1:{worker.port}" for worker in workers if worker.role == role)
        assert (getattr(gateway, role), len(set(urls))) == (urls, 2)
    assert (gateway.epd_disaggregation, gateway.worker_urls) == (True, ())
    assert {worker.threads for worker in workers} == {3}


def test_vllm_s_prefill_and_decode_keep_the_operator_s_connector_options(tmp_path):
    settings = read("""m --backend vllm --topology pd --kv-transfer-config '{"kv_buffer_device": "cpu"}'""")
    with reserved_seats(settings, tmp_path) as seats:
        prefill, decode = map(launcher_for(settings).invocation, seats)
    shared = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
    assert json.loads(prefill.words[-1]) == shared | {"kv_role": "kv_producer"}
    assert json.loads(decode.words[-1]) == shared | {"kv_role": "kv_consumer"}
    assert prefill.variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] != decode.variables["VLLM_NIXL_SIDE_CHANNEL_PORT"]


def test_the_gateway_awaits_every_rank_of_a_zmq_worker():
    settings = read("m --backend vllm --connection-mode zmq --dp-size 2 -- --data-parallel-size 3")
    with reserved_seats(settings, Path("/run/gw")) as seats:
        gateway = gateway_settings(settings, launcher_for(settings), seats)
    assert (gateway.zmq_engine_count, gateway.model_path) == (3, "m")
    assert len({url for url in gateway.worker_urls if url.startswith("ipc:///run/gw/")}) == 2


def test_workers_on_loopback_keep_their_own_traffic_there():
    variables = loopback_variables(read("m --topology pd"), "ITS_HOST")
    assert variables.keys() == {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES", "ITS_HOST"}
    assert loopback_variables(read("m --topology pd --worker-host 10.0.0.1"), "ITS_HOST") == {}
