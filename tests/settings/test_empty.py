"""A value that did not arrive, as from an unset shell variable, must not open the gateway."""

import pytest

from herder.core.errors import SetupError
from herder.settings.schema import flag_of, variable_of
from tests.settings.test_smg import launch

RESTRICTIONS = ["tenant_api_key", "control_plane_api_keys", "jwt_role_mapping", "mm_allowed_media_domains"]


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "a.yaml").write_text(text)
        return f"--config={tmp_path / 'a.yaml'}"

    return write


@pytest.mark.parametrize("name", RESTRICTIONS)
def test_a_restriction_needs_a_value_each_time_that_its_flag_is_given(name):
    flag = flag_of(name)
    for argv in ([flag], [flag, "--port", "1"], [flag, "a:b", flag]):
        with pytest.raises(SetupError, match=f"^{flag} needs a value$"):
            launch(*argv, environ={variable_of(flag): "c:d"})


@pytest.mark.parametrize("name", RESTRICTIONS)
@pytest.mark.parametrize("value", ['""', '" "', '","', "[]", "[~]", '[""]'])
def test_a_restriction_with_no_entry_is_refused(config, name, value):
    with pytest.raises(SetupError, match=f"{name} is empty"):
        launch(config(f"{name}: {value}"))


def test_a_variable_of_keys_that_holds_only_a_comma_is_refused():
    with pytest.raises(SetupError, match="HERDER_TENANT_API_KEY is empty"):
        launch(environ={"HERDER_TENANT_API_KEY": ","})


@pytest.mark.parametrize(
    "name", [*RESTRICTIONS, "tenant_api_key_file", "control_plane_api_keys_file", "jwt_issuer"]
)
def test_a_restriction_that_counts_as_not_set_is_warned_of(config, name):
    _, warnings = launch(config(f"{name}:"), environ={variable_of(flag_of(name)): ""})
    assert [warning.endswith("is empty, so it counts as not set") for warning in warnings] == [True, True]


def test_another_list_may_be_empty_but_not_empty_text(config):
    assert launch("--worker-urls", "--port", "1")[0].worker_urls == ()
    assert launch(config("request_id_headers: []"))[0].request_id_headers == ()
    with pytest.raises(SetupError, match="worker_urls is empty"):
        launch(config('worker_urls: ""'))
