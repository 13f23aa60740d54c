"""The benchmark's own checks must be able to fail."""

import asyncio
import json
import sys

import pytest

from benchmarks import __main__ as command
from benchmarks.case import Figure, Invalid, Options
from benchmarks.client import Chat, Reply, faults, send
from benchmarks.processes import Process, gateway
from benchmarks.streams import most_at_once
from herder.sim.vocabulary import random_text
from herder.sim.worker import SimWorker


def chats_for(worker, count):
    return [Chat.of(random_text(40, n), 6, worker.tokenizer, stream=n % 2 == 0) for n in range(count)]


@pytest.mark.parametrize(
    ("order", "fault"),
    [
        (lambda worker: worker.say(random_text(9)), "said"),
        (lambda worker: worker.say("Hi"), "finish reasons"),
        (lambda worker: worker.end_after(5, done=True), "malformed"),
        (lambda worker: worker.die_after(2), "cut off"),
        (lambda worker: worker.fail(503), "status 503"),
    ],
)
async def test_the_client_finds_the_one_wrong_reply(order, fault):
    async with SimWorker("http") as worker:
        chats = chats_for(worker, 5)
        assert faults(await send(worker.url, chats, 2, limit=60)) == []
        order(worker)
        (found,) = faults(await send(worker.url, chats[:1], 1, limit=60))
        assert found.startswith(fault)


def test_only_overlapping_streams_count_as_at_once():
    spans = [(0, 2), (1, 5), (3, 6), (4, 7), (8, 9)]
    assert most_at_once([Reply(None, 200, [], [start], ended=end) for start, end in spans]) == 3


@pytest.mark.parametrize(
    ("target", "passed"),
    [
        ({}, None),
        ({"max_ratio": 0.5}, True),
        ({"max_ratio": 0.4}, False),
        ({"min_ratio": 0.6}, False),
        ({"min_value": 3}, False),
        ({"max_value": 3}, True),
        ({"max_value": 3, "binds_all": True}, False),
    ],
)
def test_targets_apply_to_medians(target, passed):
    assert Figure("x", "s", {"herder": [1, 2, 90], "smg": [4]}, **target).passed is passed


def test_gateways_take_turns_going_first():
    assert list(Options(rounds=2).turns()) == [(0, "herder"), (0, "smg"), (1, "smg"), (1, "herder")]


@pytest.mark.parametrize(("case", "status"), [("speed-met", 0), ("speed", 1), ("wrong", 1)])
def test_the_exit_status_and_the_file_tell_of_a_miss(case, status, monkeypatch, tmp_path, capsys):
    def measuring(value):
        async def run(options):
            return [Figure("x", "s", {"herder": [value]}, max_value=1)]

        return run

    async def wrong(options):
        raise Invalid("a reply was wrong")

    cases = {"speed-met": measuring(1), "speed-missed": measuring(2), "wrong": wrong}
    monkeypatch.setattr(command, "find_cases", lambda: cases)
    assert command.main([case, "--results", str(tmp_path)]) == status
    assert ("FAIL" in capsys.readouterr().out) == bool(status)
    (saved,) = tmp_path.iterdir()
    assert all(each["passed"] for each in json.loads(saved.read_text())["cases"].values()) == (not status)


@pytest.mark.slow
async def test_cpu_and_memory_count_child_processes(tmp_path):
    child = "import time; x = b'x' * 80_000_000\n"
    child += "while time.process_time() < 0.3: pass\nprint('!'); time.sleep(99)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-uc', {child!r}])"
    process = Process([sys.executable, "-c", parent], tmp_path / "output")
    try:
        await process.until(lambda: asyncio.to_thread(process.output))
        assert process.cpu_seconds() >= 0.28
        assert process.peak_bytes() > 80e6
    finally:
        process.stop()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize(
    "name", [pytest.param("herder", marks=pytest.mark.slow), pytest.param("smg", marks=pytest.mark.interop)]
)
async def test_default_answers_can_be_checked_behind_a_gateway(name, protocol):
    async with SimWorker(protocol, kv_events=True) as worker, gateway(name, [worker.url]) as front:
        assert faults(await send(front.url, chats_for(worker, 8), 4, limit=60)) == []
