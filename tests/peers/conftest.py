import pytest

from tests.store.servers import PATIENCE, postgres_server, redis_server  # noqa: F401


@pytest.fixture(autouse=True)
def patient_redis_link(monkeypatch):
    """A stall of a second would pass for an outage, in which each replica has limits of its own."""
    monkeypatch.setattr("herder.peers.redis_link.CALL_SECS", PATIENCE)
