"""A pipe, such as a shell's `<(...)`, gives its text only once."""

import os

import pytest

from herder import Gateway, GatewaySettings, SetupError
from herder.cli import launch
from herder.cli.serve_flags import read_serve_settings
from herder.settings.pipes import refuse_pipes
from herder.settings.schema import flag_of

READ_AGAIN = [
    "tenant_api_key_file",
    "control_plane_api_keys_file",
    "tenant_rate_limit_config",
    "tls_cert_path",
    "tls_key_path",
    "ca_cert_paths",
    "client_cert_path",
    "client_key_path",
    "chat_template",
]
READ_BY_EACH_PROCESS = ["priority_scheduler_config", "mcp_config_path", "schema_config", "kubeconfig"]


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    os.write(writing, b"api_key: sk-1\n")
    os.close(writing)
    yield f"/dev/fd/{reading}"
    os.close(reading)


@pytest.mark.parametrize("name", READ_AGAIN)
def test_a_file_that_is_read_again_cannot_be_a_pipe(pipe, name):
    with pytest.raises(SetupError, match=f"^{flag_of(name)} {pipe} must be a regular file, since it is"):
        Gateway(GatewaySettings(**{name: pipe}))


@pytest.mark.parametrize("name", READ_AGAIN + READ_BY_EACH_PROCESS)
def test_a_pipe_is_refused_before_several_processes_start(pipe, name, monkeypatch):
    monkeypatch.setattr(launch, "run_until_signal", lambda _: 0)
    with pytest.raises(SetupError, match=f"^{flag_of(name)} {pipe} must be a regular file"):
        launch.main(["--processes", "2", flag_of(name), pipe])


@pytest.mark.parametrize("name", READ_BY_EACH_PROCESS)
def test_one_process_takes_a_pipe_that_it_reads_once(pipe, name):
    refuse_pipes(GatewaySettings(**{name: pipe}))


def test_a_link_to_a_regular_file_and_the_null_device_are_taken(tmp_path):
    (tmp_path / "data").touch()
    (tmp_path / "keys").symlink_to("data")
    refuse_pipes(GatewaySettings(processes=2, tenant_api_key_file=tmp_path / "keys", kubeconfig=os.devnull))


def test_serve_keeps_the_settings_in_a_piped_config_file(pipe):
    assert read_serve_settings(["model", "--config", pipe], print, environ={}).api_key == "sk-1"
