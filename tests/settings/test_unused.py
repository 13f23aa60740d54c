import pytest

from herder import Gateway, GatewaySettings, SetupError
from herder.settings.unused import warn_of_unused
from tests.settings.test_smg import launch


@pytest.mark.parametrize(
    ("given", "needed"),
    [
        ("--tenant-rate-limit-config a.yaml", "--tenant-rate-limit-enabled"),
        ("--priority-scheduler-config a.yaml", "--priority-scheduler-enabled"),
        ("--priority-scheduler-default-max-class bulk", "--priority-scheduler-enabled"),
        ("--tenant-header-name x-team", "--trust-tenant-header"),
        ("--jwt-role-mapping ops=admin", "--jwt-issuer"),
        ("--otlp-traces-endpoint collector:4317", "--enable-trace"),
        ("--service-discovery-namespace models", "--service-discovery"),
        ("--discovery-check-interval-secs 5", "--discovery-file"),
        ("--history-memory-retention-secs 60", "--history-backend memory"),
        ("--postgres-pool-max 2", "--history-backend postgres"),
        ("--redis-retention-days 1", "--history-backend redis"),
    ],
)
def test_a_setting_without_the_one_that_it_needs_is_warned_of(caplog, given, needed):
    value = ["x"] if needed in ("--jwt-issuer", "--discovery-file") else []
    warn_of_unused(launch(*given.split(), *needed.split(), *value)[0])
    assert caplog.messages == []
    Gateway(launch(*given.split())[0])
    assert caplog.messages == [f"{given.split()[0]} has no effect without {needed}"]


def test_either_way_to_choose_kubernetes_counts(caplog):
    warn_of_unused(GatewaySettings(discovery_provider="kubernetes", service_discovery_port=8000))
    assert caplog.messages == []


def test_a_second_config_file_is_refused():
    with pytest.raises(SetupError, match=r"^--config is given twice; Herder reads one file$"):
        launch("--config", "a.yaml", "--config=b.yaml")
