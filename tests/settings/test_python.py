"""Settings that a program builds get the checks of flags."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from herder import Gateway, GatewaySettings, SetupError
from herder.cli.logs import logging_to
from herder.settings.commands import ServeSettings
from tests.settings.test_smg import launch


@pytest.mark.parametrize(
    ("name", "given", "taken"),
    [
        ("worker_urls", ["http://a", "http://b"], ("http://a", "http://b")),
        ("worker_urls", "grpc://a:1", ("grpc://a:1",)),
        ("tenant_api_key", [], ()),
        ("prefill", ["http://a", 8998], ("http://a", "8998")),
        ("ca_cert_paths", Path("my ca.pem"), ("my ca.pem",)),
        ("chat_template", Path("/a/b.jinja"), "/a/b.jinja"),
        ("processes", 1, "1"),
        ("port", "80", 80),
        ("max_payload_size", 1e6, 10**6),
        ("policy", "Round-Robin", "round_robin"),
        ("dp_aware", "false", False),
        ("api_key", None, None),
    ],
)
def test_a_value_is_taken_for_what_it_plainly_means(name, given, taken):
    assert repr(getattr(GatewaySettings(**{name: given}), name)) == repr(taken)


@pytest.mark.parametrize(
    ("name", "given", "problem"),
    [
        ("api_key", "", "is empty"),
        ("api_key", b"hunter2", "cannot be of the type bytes$"),
        ("api_key", False, "cannot be of the type bool$"),
        ("tenant_api_key", "", "is empty"),
        ("tenant_api_key", [""], "is empty"),
        ("tenant_api_key", [None], "cannot be None"),
        ("tenant_api_key", {"acme": "hunter2"}, "cannot be of the type dict$"),
        ("policy", "nope", "must be one of cache_aware, "),
        ("request_timeout_secs", None, "cannot be None"),
        ("request_timeout_secs", float("nan"), "must be a number"),
        ("port", 70000, "must be from 0 to 65535"),
        ("port", [80], "takes one value"),
        ("host", (), "takes one value"),
        ("queue_size", -5, "must be at least 0"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, given, problem):
    with pytest.raises(SetupError, match=f"^{name} {problem}"):
        GatewaySettings(**{name: given})


def test_checked_settings_stay_the_same_in_a_copy_and_in_another_process():
    settings, _ = launch("--selector", "a=b,c", "--retry-jitter-factor", "0.1", "--max-tree-size", "1e17")
    assert replace(settings) == settings == GatewaySettings(**json.loads(json.dumps(asdict(settings))))


def test_an_engines_arguments_stay_as_they_are():
    assert ServeSettings(engine_args=("--separator", " ", "")).engine_args == ("--separator", " ", "")


def test_the_settings_of_a_commands_log_are_warned_of_in_a_program(caplog, tmp_path):
    settings = GatewaySettings(log_level="warn", log_json=True, log_dir=tmp_path)
    with logging_to(settings):
        Gateway(settings)
    Gateway(GatewaySettings())
    assert caplog.messages == []
    Gateway(settings)
    assert [message.partition(" has no effect")[0] for message in caplog.messages] == [
        "log_level",
        "log_json",
        "log_dir",
    ]
