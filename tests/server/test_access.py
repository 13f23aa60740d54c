import pytest
import trustme

from tests.server.rig import HELLO, eventually


async def test_the_key_is_required_of_clients_and_sent_to_workers(rig):
    worker = await rig.worker("http", api_key="secret")
    client = await rig.gateway(worker, api_key="secret")

    refused = [
        await client.chat(),
        await client.chat({"authorization": "Bearer x"}),
        await client.get("/workers"),
    ]
    allowed = [await client.chat({"Authorization": "bearer secret"}), await client.get("/health")]

    assert [reply.status for reply in refused + allowed] == [401, 401, 401, 200, 200]
    assert [call.headers["authorization"] for call in worker.calls] == ["Bearer secret"]


async def test_a_workers_own_key_wins(rig):
    worker = await rig.worker("http", api_key="own")
    client = await rig.gateway(api_key="secret")
    key = {"authorization": "Bearer secret"}

    await client.post("/workers", {"url": worker.url, "api_key": "own"}, headers=key)
    await client.until_statuses("ready", headers=key)

    assert (await client.chat(key)).status == 200
    assert '"own"' not in (await client.get("/workers", headers=key)).raw


async def test_without_a_key_the_clients_authorization_is_passed_on(rig):
    worker = await rig.worker("http", api_key="theirs")
    client = await rig.gateway(worker)

    assert (await client.chat({"authorization": "Bearer theirs"})).status == 200
    assert (await client.chat({"authorization": "Bearer wrong"})).status == 401


@pytest.fixture
def certificates(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    return tmp_path


async def test_tls_workers_are_used_only_if_trusted(rig, protocol, certificates):
    worker = await rig.worker(protocol, tls=(certificates / "cert.pem", certificates / "key.pem"))
    trusting = await rig.gateway(worker, ca_cert_paths=(str(certificates / "ca.pem"),))
    wary = await rig.gateway(worker, wait=False)

    async def last_error():
        return (await wary.workers())[0].get("last_error")

    reply = await trusting.chat(max_tokens=3)
    assert reply.data["choices"][0]["message"]["content"] == worker.expected(HELLO, 3)
    assert "certificate" in await eventually(last_error)
