"""The gateway watches a second API server, so that pods can change through the first while it is away."""

import asyncio
import contextlib
import signal

import pytest

from herder.fleet.discovery import watch
from tests.discovery.cluster import ApiServer
from tests.discovery.fleets import additions, until_fleet, until_logged

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def second(api):
    # With no cache of its own, it has only the history that etcd has.
    with ApiServer(api.cluster, "--watch-cache=false") as server:
        yield server


@pytest.fixture
def kubeconfig(second, tmp_path):
    return second.kubeconfig(tmp_path / "second.kubeconfig")


@contextlib.asynccontextmanager
async def stopped(server):
    server.stop()
    try:
        yield
    finally:
        await asyncio.to_thread(server.start)


@contextlib.asynccontextmanager
async def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("outage", [stopped, frozen])
async def test_workers_serve_through_an_outage_and_missed_changes_arrive_after_it(
    rig, second, kubeconfig, namespace, watching, caplog, monkeypatch, outage
):
    monkeypatch.setattr(watch, "WATCH_SECS", 1)
    monkeypatch.setattr(watch, "SLACK_SECS", 2)
    kept, deleted, added = [await rig.worker("http") for _ in range(3)]
    namespace.pod("kept", kept)
    namespace.pod("deleted", deleted)
    client = await watching(kubeconfig=kubeconfig)
    await until_fleet(client, kept, deleted)

    async with outage(second):
        await until_logged(caplog, f"The Kubernetes API at {second.url} cannot be reached")
        namespace.delete("deleted")
        namespace.pod("added", added)
        newcomer = await watching(kubeconfig=kubeconfig)
        await until_fleet(client, kept, deleted)
        assert (await client.chat()).status == 200
        assert (await newcomer.get("/readiness")).status == 503
        assert await client.metric("smg_discovery_snapshot_errors_total", reason="unreadable") > 0

    await until_fleet(client, kept, added)
    assert await additions(client) == 3
    await until_fleet(newcomer, kept, added)
    await until_logged(caplog, "Discovery works again")


async def test_an_expired_watch_is_followed_by_a_new_list(
    rig, api, kubeconfig, namespace, watching, caplog, monkeypatch
):
    monkeypatch.setattr(watch, "WATCH_SECS", 1)
    kept, added = await rig.worker("http"), await rig.worker("http")
    namespace.pod("kept", kept)
    client = await watching(kubeconfig=kubeconfig)
    await until_fleet(client, kept)

    unrelated = namespace.pod("unrelated", labels={})
    api.cluster.etcd.forget_history(before=unrelated["metadata"]["resourceVersion"])
    await until_logged(caplog, "The watch of regular pods has expired")
    namespace.pod("added", added)

    await until_fleet(client, kept, added)
    assert await additions(client) == 2
    assert await client.metric("smg_discovery_snapshot_errors_total") == 0
