import os
import re
import subprocess
from pathlib import Path

import pytest

from herder.core.errors import SetupError
from herder.formats.chat.options import chat_options
from herder.settings.commands import ServeSettings
from herder.settings.gateway import GatewaySettings
from herder.settings.parse import parse_settings, vocabulary
from herder.settings.schema import settings_of
from herder.settings.smg import SMG_FLAGS, SMG_SERVE_FLAGS, SMG_SPELLINGS, serve_spellings


def rows_of(name):
    return [line.split() for line in Path(__file__).with_name(name).read_text().splitlines()[1:]]


ROWS = rows_of("smg_launch_flags.txt")
CHOICES = dict(rows_of("smg_launch_choices.txt"))
ARITY = {flag: arity for flag, arity, *_ in ROWS}


def launch(*argv, environ=None):
    warnings = []
    settings = parse_settings(
        GatewaySettings,
        argv,
        prog="herder launch",
        description="",
        environ=environ or {},
        foreign=SMG_FLAGS,
        spellings=SMG_SPELLINGS,
        warn=warnings.append,
    )
    return settings, warnings


def own_flags(cls):
    return {flag for entry in settings_of(cls) for flag in (entry.flag, *entry.option.aliases)}


def test_every_smg_flag_is_known_and_takes_its_values():
    known = vocabulary(settings_of(GatewaySettings), SMG_FLAGS, SMG_SPELLINGS)
    assert len(ARITY) > 200
    for flag, arity in ARITY.items():
        entry = known[flag.replace("--no-", "--")]
        assert entry.switch == (arity == "0"), flag
        assert entry.many or arity != "many", flag


def test_every_value_that_smg_lists_is_taken_but_oracle():
    refused = []
    for flag, values in CHOICES.items():
        for value in values.split(","):
            try:
                chat_options(launch(flag, value)[0])
            except SetupError:
                refused.append((flag, value))
    assert refused == [("--history-backend", "oracle")]


def test_the_flags_of_wasm_the_mesh_oracle_and_rl_are_refused_and_no_others():
    refused = {entry.flag for entry in SMG_FLAGS if entry.treatment == "refused"}
    assert refused == {flag for flag in ARITY if re.search("wasm|mesh|oracle|-rl|--router-selector", flag)}


def test_smgs_variables_for_its_databases_are_read_below_herders_own():
    environ = {"REDIS_URL": "redis://a", "HERDER_REDIS_URL": "redis://b", "REDIS_RETENTION_DAYS": "-1"}
    settings, _ = launch(environ=environ | {"POSTGRES_DB_URL": "postgres://c"})
    assert (settings.redis_url, settings.redis_retention_days) == ("redis://b", -1)
    assert settings.postgres_db_url == "postgres://c"


def test_the_table_holds_no_stale_entry():
    listed = [entry.flag for entry in SMG_FLAGS] + list(SMG_SPELLINGS)
    assert len(listed) == len(set(listed))
    assert not set(listed) & own_flags(GatewaySettings), "these are settings now; take them out of the table"
    assert not {entry.flag for entry in SMG_SERVE_FLAGS} & own_flags(ServeSettings)
    assert set(listed) <= set(ARITY)


def test_a_script_that_spells_out_every_default_starts():
    settings, _ = launch(*(word for flag, _, *default in ROWS if default for word in (flag, *default)))
    assert (settings.host, settings.backend, settings.max_concurrent_requests) == ("0.0.0.0", "sglang", -1)


def test_a_typical_script_keeps_its_meaning():
    settings, warnings = launch(
        *("--worker-urls", "http://a:1", "http://[::1]:2", "--policy=power_of_two", "--enable-igw"),
        *("--worker-urls=grpc://c:3", "--model", "m", "--model-alias", "x=m", "--model-alias", "y=m"),
        *("--worker-auto-recovery", "--no-remove-unhealthy-workers", "--tokenizer-cache-enable-l1"),
        *("--history-backend", "none", "--cors-allowed-origins", "--prometheus-duration-buckets", "0.1", "1"),
    )
    assert settings == GatewaySettings(
        worker_urls=("http://a:1", "http://[::1]:2", "grpc://c:3"),
        policy="power_of_two",
        model_path="m",
        model_alias=("x=m", "y=m"),
        history_backend="none",
        prometheus_duration_buckets=(0.1, 1.0),
    )
    assert (settings.host, warnings) == ("127.0.0.1", [])


def test_a_tuning_flag_warns_once_however_it_is_spelled():
    settings, warnings = launch("--cache-threshold", "0.5", "--cache-match-threshold=0.4", "--port", "1")
    assert settings.port == 1
    assert len(warnings) == 1
    assert "--cache-match-threshold has no effect" in warnings[0]


def test_every_refused_flag_is_named_and_its_value_is_kept_out_of_the_message():
    for entry in (entry for entry in SMG_FLAGS if entry.treatment == "refused"):
        with pytest.raises(SetupError, match=f"^{entry.flag} .*is not supported: .+") as refusal:
            launch(entry.flag, *([] if entry.switch else ["hunter2"]))
        assert entry.harmless or "hunter2" not in str(refusal.value)


def test_no_flag_that_guards_or_changes_answers_is_merely_ignored():
    weighty = re.compile(r"tls|cert|-key-path|api-key|jwt|tenant-header|auth|password|cors|allow|parser|wasm")
    assert len([flag for flag in ARITY if weighty.search(flag)]) > 20
    assert not [e.flag for e in SMG_FLAGS if e.treatment != "refused" and weighty.search(e.flag)]


def test_a_missing_feature_is_refused_from_a_variable_or_a_file_too(tmp_path):
    with pytest.raises(SetupError, match="HERDER_ENABLE_WASM is not supported"):
        launch(environ={"HERDER_ENABLE_WASM": "1"})
    config = tmp_path / "herder.yaml"
    config.write_text("enable_wasm: false\nmesh_peer_urls: []\noracle_password:\n")
    assert launch("--config", str(config)) == (GatewaySettings(), [])
    config.write_text("enable_wasm: true\n")
    with pytest.raises(SetupError, match="enable_wasm is not supported"):
        launch("--config", str(config))


def test_serve_takes_smg_serves_spellings():
    argv = "--model m --dp-size 2 --router-policy random --connection-mode grpc --worker-startup-timeout 9"
    settings = parse_settings(
        ServeSettings,
        argv.split(),
        prog="herder serve",
        description="",
        positional=("model",),
        environ={},
        foreign=SMG_FLAGS + SMG_SERVE_FLAGS,
        spellings=serve_spellings(),
    )
    assert settings == ServeSettings(
        model_path="m", data_parallel_size=2, policy="random", worker_startup_timeout_secs=9
    )


@pytest.mark.interop
def test_the_list_of_flags_is_the_real_one():
    if "HERDER_SMG" not in os.environ:
        pytest.skip("set HERDER_SMG to the smg command")
    command = [os.environ["HERDER_SMG"], "launch", "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    real = {}
    for heading in re.findall(r"^  (--\S.*?)(?:  |$)", text, re.MULTILINE):
        for flag, _, values in (spelling.partition(" ") for spelling in heading.split(", ")):
            real[flag] = "many" if "..." in values else "1" if values else "0"
    assert real == ARITY
    assert dict(re.findall(r"^  (--\S+) \{(.*?)\}", text, re.MULTILINE)) == CHOICES
