import asyncio
import gzip
import ssl

import pytest
import trustme
from aiohttp import web

from herder import GatewaySettings, SetupError
from herder.media.errors import BadMedia
from herder.media.fetch import Fetcher
from tests.media.origin import open_origin, redirect
from tests.server.rig import eventually


@pytest.fixture
async def origin():
    async with open_origin() as origin:
        yield origin


@pytest.fixture
async def fetcher():
    """Every name that ends in `.test` leads to loopback, and no other resolves."""
    made = []

    async def resolve(host):
        if not host.lower().rstrip(".").endswith(".test"):
            raise OSError("no such name")
        return ["127.0.0.1"]

    def make(private=True, **settings):
        made.append(
            fetcher := Fetcher(GatewaySettings(mm_allow_private_media_hosts=private, **settings), resolve)
        )
        return lambda url, limit=1000: fetcher.fetch(url, "image", limit)

    yield make
    for each in made:
        await each.close()


@pytest.mark.parametrize("host", ["127.0.0.1", "media.test", "[::ffff:127.0.0.1]", "2130706433"])
async def test_a_private_address_needs_the_flag(origin, fetcher, host):
    url = origin.url("/a", b"file", host)
    with pytest.raises(BadMedia, match="--mm-allow-private-media-hosts"):
        await fetcher(private=False)(url)
    assert not origin.requests


async def test_a_local_file_is_never_read(tmp_path, origin, fetcher):
    (path := tmp_path / "own.png").write_bytes(b"file")
    for url in (str(path), path.as_uri(), origin.url("/a", redirect(path.as_uri()))):
        with pytest.raises(BadMedia, match="http"):
            await fetcher()(url)


async def test_every_redirect_is_checked_against_the_listed_hosts(origin, fetcher):
    fetch = fetcher(mm_allowed_media_domains=(" Media.Test ",))
    origin.url("/file", b"file")
    assert await fetch(origin.url("/near", redirect("file"), "MEDIA.test")) == b"file"
    assert "cookie" not in origin.requests[-1].headers
    with pytest.raises(BadMedia, match=r"'other\.test' is not among"):
        await fetch(origin.url("/far", redirect(origin.url("/file", host="other.test")), "media.test"))
    assert origin.requests[-1].path == "/far"


async def test_hosts_may_be_listed_with_commas_as_for_smg(origin, fetcher):
    fetch = fetcher(mm_allowed_media_domains=("media.test, other.test,",))
    for host in ("media.test", "other.test"):
        assert await fetch(origin.url("/file", b"file", host)) == b"file"


async def test_a_listed_host_must_still_be_public(origin, fetcher):
    with pytest.raises(BadMedia, match="not public"):
        await fetcher(False, mm_allowed_media_domains=("media.test",))(
            origin.url("/a", b"file", "media.test")
        )


@pytest.mark.parametrize("entry", ["https://media.test", "*.media.test", "media.test:80", "", ","])
def test_a_listed_host_is_a_bare_name(entry):
    with pytest.raises(SetupError, match="bare host names" if entry else "is empty"):
        Fetcher(GatewaySettings(mm_allowed_media_domains=(entry,)))


async def test_a_password_does_not_follow_a_redirect_to_another_host(origin, fetcher):
    far = origin.url("/file", b"file", "other.test")
    assert await fetcher()(origin.url("/a", redirect(far), "me:secret@media.test")) == b"file"
    assert ["authorization" in each.headers for each in origin.requests] == [True, False]


async def test_the_certificate_is_checked_against_the_name(tmp_path, fetcher):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("media.test").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    fetch = fetcher(ca_cert_paths=(str(tmp_path / "ca.pem"),))
    async with open_origin(tls) as origin:
        assert await fetch(origin.url("/a", b"file", "media.test")) == b"file"
        with pytest.raises(BadMedia, match="certificate"):
            await fetch(origin.url("/a", host="other.test"))


async def long_without_a_length(request):
    reply = web.StreamResponse()
    await reply.prepare(request)
    await reply.write(bytes(2000))
    await asyncio.sleep(60)


async def cut_off(request):
    reply = web.StreamResponse(headers={"content-length": "100"})
    await reply.prepare(request)
    await reply.write(bytes(50))
    request.transport.close()
    return reply


def gzipped(data):
    async def handle(request):
        return web.Response(body=gzip.compress(data), headers={"content-encoding": "gzip"})

    return handle


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "status 404"),
        (bytes(1001), "limit of 1,000 bytes"),
        (long_without_a_length, "limit of 1,000 bytes"),
        (gzipped(bytes(100_000)), "limit of 1,000 bytes"),
        (cut_off, "cut off"),
        (redirect("/a"), "more than 5 times"),
        (redirect("http://media.test:x/"), "malformed"),
        (redirect("http://nowhere.invalid/"), "does not resolve"),
    ],
    ids=range(8),
)
async def test_a_failure_names_its_cause(origin, fetcher, content, cause):
    with pytest.raises(BadMedia, match=cause):
        await fetcher()(origin.url("/a", content))


@pytest.mark.parametrize(
    "url", ["http://", "http://media.test:99999/", "http://media.test:x/", "http://a\0b/"]
)
async def test_a_malformed_url_is_refused(fetcher, url):
    with pytest.raises(BadMedia, match="malformed"):
        await fetcher()(url)


async def test_a_file_that_was_stored_compressed_is_unpacked(origin, fetcher):
    assert await fetcher()(origin.url("/a b", gzipped(b"file"))) == b"file"


async def test_a_compressed_file_is_read_to_its_end(origin, fetcher):
    def stored(body):
        async def reply(request):
            return web.Response(body=body, headers={"content-encoding": "gzip"})

        return reply

    joined = gzip.compress(b"one ") + gzip.compress(b"two")
    assert await fetcher()(origin.url("/a", stored(joined))) == b"one two"
    with pytest.raises(BadMedia, match="cut off"):
        await fetcher()(origin.url("/b", stored(joined[:-10])))


async def test_a_silent_server_runs_out_of_time(origin, fetcher):
    origin.open.clear()
    with pytest.raises(BadMedia, match="--mm-fetch-timeout-secs"):
        await fetcher(mm_fetch_timeout_secs=0.05)(origin.url("/a"))


async def test_one_download_serves_all_and_outlives_the_waiter_that_began_it(origin, fetcher):
    fetch, url = fetcher(), origin.url("/a", b"file")
    origin.open.clear()
    first, *others = (asyncio.create_task(fetch(url)) for _ in range(3))
    await eventually(lambda: origin.requests)
    first.cancel()
    await asyncio.wait([first])
    origin.open.set()
    assert await asyncio.gather(*others) == [b"file"] * 2
    assert len(origin.requests) == 1
    assert await fetch(origin.url("/a", b"changed")) == b"changed"


async def test_a_download_ends_with_its_last_waiter(origin, fetcher):
    origin.open.clear()
    waiter = asyncio.create_task(fetcher(mm_fetch_timeout_secs=600)(origin.url("/a")))
    await eventually(lambda: origin.requests)
    waiter.cancel()
    await eventually(lambda: origin.requests[0].transport is None)
