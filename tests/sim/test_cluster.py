import math

import aiohttp
import pytest

from benchmarks.processes import engine_flags, workers
from herder.cli.main import main
from herder.settings.parse import parse_settings
from herder.settings.sim import SimSettings
from herder.sim.cluster import build_workers, engine_model
from herder.sim.engine import EngineModel


def parse(*flags):
    return parse_settings(SimSettings, flags, prog="herder sim", description="", environ={})


@pytest.mark.parametrize(
    "model",
    [
        EngineModel(),
        EngineModel(
            prefill_rate=1e3, step=0.008, slowdown=16, warm_up=3, max_running=2, wait_for_blocks=True
        ),
    ],
)
def test_any_engine_model_can_be_given_as_flags(model):
    assert engine_model(parse(*engine_flags(model))) == model


def test_fault_rates_are_seeded_shares():
    def kinds():
        (worker,) = build_workers(parse("--error-rate", "0.2", "--die-rate", "0.1"))
        return [getattr(worker.script.next_failure(), "kind", None) for _ in range(2000)]

    drawn = kinds()
    assert drawn == kinds()
    for kind, share in (("status", 0.2), ("die", 0.1), ("end", 0)):
        assert math.isclose(drawn.count(kind) / len(drawn), share, abs_tol=0.03)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--workers 2 --base-port 65535", "65535"),
        ("--error-rate 0.6 --die-rate 0.6", "more than 1"),
        ("--api-key k", "--protocol http"),
        ("--tls-cert-path c.pem", "--tls-key-path"),
        ("--tls-cert-path c.pem --tls-key-path k.pem", "c.pem"),
        ("--chat-template missing.jinja", "missing.jinja"),
        ("--tokenizer-path missing", "missing holds no tokenizer.json"),
    ],
)
def test_bad_flags_get_one_line(flags, cause, capsys):
    assert main(["sim", *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.slow
async def test_the_command_serves_and_obeys_its_control_port():
    flags = ["--workers", "2", "--protocol", "http", "--say", "Hello", "--step-ms", "1"]
    async with workers(*flags) as fleet, aiohttp.ClientSession() as http:
        await fleet.control("stop", 0)
        with pytest.raises(aiohttp.ClientConnectionError):
            await http.get(f"{fleet.urls[0]}/health")
        await fleet.control("start")
        reply = await (await http.post(f"{fleet.urls[0]}/v1/completions", json={"prompt": "Hi"})).json()
        assert reply["choices"][0]["text"] == "Hello"
        assert [each["totals"]["requests"] for each in await fleet.stats()] == [1, 0]
        for action, which in (("stop", 2), ("dance", 0)):
            with pytest.raises(aiohttp.ClientResponseError, match="404"):
                await fleet.control(action, which)
