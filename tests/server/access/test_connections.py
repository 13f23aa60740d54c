"""TLS both ways, and connections that say nothing."""

import asyncio
import ssl
from urllib.parse import urlsplit

import aiohttp
import pytest
import trustme

from tests.server.rig import HELLO, events_of, eventually, streamed_text


@pytest.fixture(autouse=True)
def quick_reloads(monkeypatch):
    monkeypatch.setattr("herder.core.reloader.POLL_SECS", 0.02)


def trusting(authority):
    authority.configure_trust(context := ssl.create_default_context())
    return context


def issue(authority, path):
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)


async def test_a_new_certificate_is_served_while_a_stream_goes_on(rig, tmp_path, caplog):
    old, new, path = trustme.CA(), trustme.CA(), tmp_path / "server.pem"
    issue(old, path)
    worker = await rig.worker()
    client = await rig.gateway(worker, wait=False, tls_cert_path=str(path))

    async def trusted_by(authority):
        try:
            return (await client.get("/readiness", ssl=trusting(authority))).status == 200
        except aiohttp.ClientConnectorCertificateError:
            return False

    await eventually(lambda: trusted_by(old))
    worker.hold(after=1)
    body = {"messages": HELLO, "stream": True}
    stream = asyncio.create_task(client.post("/v1/chat/completions", body, ssl=trusting(old)))
    await worker.called(sent=1)
    path.write_text("half a certificate")
    await eventually(lambda: "stays in use" in caplog.text)
    assert await trusted_by(old)
    issue(new, path)
    await eventually(lambda: trusted_by(new))
    worker.release()

    assert not await trusted_by(old)
    assert streamed_text(events_of((await stream).raw)) == worker.expected(HELLO)


async def test_a_worker_that_demands_a_certificate_is_reached_once_the_right_one_is_there(
    rig, tmp_path, protocol
):
    ours, wrong = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(tmp_path / "ca.pem")
    issue(wrong, tmp_path / "client.pem")
    worker = await rig.worker(protocol)
    demanding = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    demanding.verify_mode = ssl.CERT_REQUIRED
    demanding.set_alpn_protocols(["h2", "http/1.1"])
    ours.configure_trust(demanding)
    ours.issue_cert("127.0.0.1").configure_cert(demanding)

    async def pump(reader, writer):
        try:
            while data := await reader.read(65_536):
                writer.write(data)
        except OSError:
            pass
        finally:
            writer.close()

    async def end_tls(reader, writer):
        behind = await asyncio.open_connection("127.0.0.1", urlsplit(worker.url).port)
        await asyncio.gather(pump(reader, behind[1]), pump(behind[0], writer))

    front = await asyncio.start_server(end_tls, "127.0.0.1", 0, ssl=demanding)
    rig.stack.callback(front.close)
    url = f"{protocol}s://127.0.0.1:{front.sockets[0].getsockname()[1]}"
    files = {"ca_cert_paths": (str(tmp_path / "ca.pem"),), "client_cert_path": str(tmp_path / "client.pem")}
    client = await rig.gateway(url, wait=False, **files)

    async def refused():
        return "last_error" in (await client.workers())[0]

    await eventually(refused)
    issue(ours, tmp_path / "client.pem")
    await client.until_statuses("ready")
    assert (await client.chat()).status == 200


async def test_a_connection_with_no_whole_head_is_closed_and_a_slow_answer_is_not(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker, header_read_timeout_secs=0.4)
    worker.hold()
    slow = asyncio.create_task(client.chat())
    await worker.called()

    for start in (b"", b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\n"):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(client.url).port)
        writer.write(start)
        assert await asyncio.wait_for(reader.read(), 20) == b""
        writer.close()
    worker.release()

    assert (await slow).status == 200
