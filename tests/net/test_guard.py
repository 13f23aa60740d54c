"""No test here connects anywhere but to its own servers on 127.0.0.1."""

import asyncio
import ssl
from ipaddress import ip_address

import httpx2
import pytest
import trustme

from herder.core.errors import SetupError
from herder.net.guard import Blocked, Guard, is_public, literal_address
from herder.net.guarded_http import GuardedTransport

PUBLIC = "8.8.8.8 172.32.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808 2002:808:808::1"
NOT_PUBLIC = """0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 127.0.0.1 169.254.169.254 168.63.129.16 172.16.0.1
    192.0.0.192 192.168.1.1 198.18.0.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 ::7f00:1 ::ffff:127.0.0.1 ::ffff:0:a00:1 64:ff9b::a00:1 64:ff9b:1::808:808 2002:7f00:1::1
    2001::1 2001:db8::1 fd00:ec2::254 fe80::1 fe80::1%eth0 fec0::1 ff02::1"""


def resolving(names):
    async def resolve(host):
        if host not in names:
            raise OSError("unknown name")
        return names[host]

    return resolve


def test_which_addresses_are_public():
    everything = [*PUBLIC.split(), *NOT_PUBLIC.split()]
    assert [each for each in everything if is_public(ip_address(each))] == PUBLIC.split()


@pytest.mark.parametrize("host", ["2130706433", "0x7f000001", "0x7f.1", "127.1", "0177.0.0.1", "127.0.0.1."])
async def test_odd_spellings_are_read_as_addresses(host):
    assert literal_address(host.rstrip(".")) == ip_address("127.0.0.1")
    with pytest.raises(Blocked):
        await Guard(resolver=resolving({})).addresses(host)


async def test_every_address_of_a_name_must_pass():
    names = resolving({"good": ["8.8.8.8"], "mixed": ["8.8.8.8", "10.0.0.1"], "Tools.Lan": ["192.168.0.2"]})
    assert await Guard(resolver=names).addresses("good") == ["8.8.8.8"]
    assert await Guard(["10.0.0.0/8"], names).addresses("mixed") == ["8.8.8.8", "10.0.0.1"]
    assert await Guard([" tools.LAN. "], names).addresses("Tools.Lan") == ["192.168.0.2"]
    with pytest.raises(Blocked):
        await Guard(["tools.lan", "192.168.0.0/16"], names).addresses("mixed")


@pytest.mark.parametrize("entry", ["10.0.0.0/33", "http://tools", "tools:80", "*"])
def test_a_mistyped_allowance_is_refused(entry):
    with pytest.raises(SetupError, match="CIDR"):
        Guard([entry])


class Site:
    def __init__(self, tls=None):
        self.heads = []
        self._tls = tls

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._answer, "127.0.0.1", 0, ssl=self._tls)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _answer(self, reader, writer):
        self.heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
        onward = f"302 Found\r\nlocation: http://other.test:{self.port}/"
        status = onward if head.startswith("GET /onward") else "200 OK"
        writer.write(f"HTTP/1.1 {status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n".encode())
        writer.close()


def client(guard, tls=None):
    transport = GuardedTransport(guard, tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return httpx2.AsyncClient(transport=transport, follow_redirects=True, timeout=60)


LOOPBACK = resolving({"tools.test": ["127.0.0.1"], "other.test": ["127.0.0.1"]})


async def test_a_redirect_is_checked_and_no_proxy_is_used(monkeypatch):
    async with Site() as site, Site() as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("no_proxy", "")
        async with client(Guard(["tools.test"], LOOPBACK)) as http:
            with pytest.raises(Blocked):
                await http.get(f"http://tools.test:{site.port}/onward")
            with pytest.raises(httpx2.ConnectError):
                await http.get(f"http://unknown.test:{site.port}/")
    assert (len(site.heads), proxy.heads) == (1, [])


async def test_the_checked_address_is_used_and_the_tls_name_is_kept():
    authority, serving = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("tools.test").configure_cert(serving)
    authority.configure_trust(trusting := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    async with Site(serving) as site, client(Guard(["127.0.0.1"], LOOPBACK), trusting) as http:
        assert (await http.get(f"https://tools.test:{site.port}/")).status_code == 200
        with pytest.raises(httpx2.ConnectError, match="mismatch"):
            await http.get(f"https://other.test:{site.port}/")
    (head,) = site.heads
    assert f"Host: tools.test:{site.port}" in head
