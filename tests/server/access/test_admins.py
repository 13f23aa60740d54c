import asyncio
import logging
import time

import jwt
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from herder import SetupError
from tests.server.rig import eventually


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class Issuer:
    def __init__(self):
        self.keys = {"first": rsa.generate_private_key(65537, 2048)}
        self.fetches = 0
        self.delay_secs = 0

    async def about(self, _):
        return web.json_response({"issuer": self.url, "jwks_uri": f"{self.url}/keys"})

    async def published(self, _):
        self.fetches += 1
        await asyncio.sleep(self.delay_secs)
        codecs = {kid: jwt.get_algorithm_by_name(self.algorithm(kid)) for kid in self.keys}
        keys = [codecs[kid].to_jwk(key.public_key(), True) | {"kid": kid} for kid, key in self.keys.items()]
        return web.json_response({"keys": keys})

    def algorithm(self, kid):
        return "RS256" if kid == "first" else "ES256"

    def token(self, kid="first", key=None, algorithm=None, **claims):
        usual = {"iss": self.url, "aud": "herder", "sub": "robot", "exp": time.time() + 600, "roles": ["Ops"]}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        key = self.keys[kid] if key is None else key
        return bearer(jwt.encode(claims, key, algorithm or self.algorithm(kid), {"kid": kid}))


@pytest.fixture
async def issuer():
    issuer, app = Issuer(), web.Application()
    app.add_routes(
        [web.get("/.well-known/openid-configuration", issuer.about), web.get("/keys", issuer.published)]
    )
    async with TestServer(app) as issuer.server:
        issuer.url = f"http://127.0.0.1:{issuer.server.port}"
        mapping = ("Ops=admin", "Staff = Viewer")
        issuer.settings = {"jwt_issuer": issuer.url, "jwt_audience": "herder", "jwt_role_mapping": mapping}
        yield issuer


async def test_a_token_opens_what_its_role_allows(rig, issuer):
    client = await rig.gateway(**issuer.settings)
    stranger = rsa.generate_private_key(65537, 2048)

    for headers, expected in (
        (issuer.token(), [200, 200]),
        (issuer.token(roles=None, realm_access={"roles": ["Staff", "Ops"]}), [200, 200]),
        (issuer.token(roles=None, groups="Staff"), [200, 403]),
        (issuer.token(roles=["admin", 7]), [403, 403]),
        (issuer.token(exp=time.time() - 100), [401, 401]),
        (issuer.token(exp=None), [401, 401]),
        (issuer.token(aud="another"), [401, 401]),
        (issuer.token(iss="https://another.example"), [401, 401]),
        (issuer.token(key=stranger), [401, 401]),
        (issuer.token(key="s" * 32, algorithm="HS256"), [401, 401]),
        (issuer.token(key="", algorithm="none"), [401, 401]),
        (issuer.token(key=ec.generate_private_key(ec.SECP256R1()), algorithm="ES256"), [401, 401]),
        (bearer("a.b.c"), [401, 401]),
        ({}, [401, 401]),
    ):
        replies = (
            await client.get("/workers", headers=headers),
            await client.post("/flush_cache", headers=headers),
        )
        assert [reply.status for reply in replies] == expected, replies[0].raw
    assert issuer.fetches == 1


async def test_the_issuer_s_new_key_is_fetched_and_old_ones_outlast_its_outage(rig, issuer, monkeypatch):
    monkeypatch.setattr("herder.server.access.oidc.REFETCH_SECS", 0)
    monkeypatch.setattr("herder.server.access.oidc.FRESH_SECS", 0)
    client, late = await rig.gateway(**issuer.settings), await rig.gateway(**issuer.settings)
    assert (await client.get("/workers", headers=issuer.token())).status == 200

    issuer.keys["second"] = ec.generate_private_key(ec.SECP256R1())
    assert (await client.get("/workers", headers=issuer.token("second"))).status == 200
    await issuer.server.close()
    assert [(await each.get("/workers", headers=issuer.token())).status for each in (client, late)] == [
        200,
        503,
    ]


async def test_callers_that_wait_on_a_silent_issuer_share_one_fetch(rig, issuer, monkeypatch):
    monkeypatch.setattr("herder.server.access.oidc.REFETCH_SECS", 2)
    monkeypatch.setattr("herder.server.access.oidc.FETCH_SECS", 2)
    client = await rig.gateway(**issuer.settings)
    issuer.delay_secs = 4

    replies = await asyncio.gather(*(client.get("/workers", headers=issuer.token()) for _ in range(3)))

    assert ([reply.status for reply in replies], issuer.fetches) == ([503] * 3, 1)


async def test_an_admin_s_credential_never_goes_to_a_worker(rig, issuer):
    worker = await rig.worker("http")
    client = await rig.gateway(
        worker, wait=False, control_plane_api_keys=("1:Ops:admin:hush",), **issuer.settings
    )
    await client.until_statuses("ready", headers=bearer("hush"))

    for headers in (bearer("hush"), {"x-api-key": "hush"}, issuer.token(), bearer("the-worker-s")):
        await client.chat(headers)

    assert [call.headers.get("authorization") for call in worker.calls] == [None] * 3 + [
        "Bearer the-worker-s"
    ]


async def test_changes_and_refusals_are_audited(rig, caplog):
    caplog.set_level(logging.INFO, "herder.audit")
    keys = "1:Ops:admin:hush", "2:Wall:viewer:look"
    client = await rig.gateway(control_plane_api_keys=keys, control_plane_audit_enabled=True)

    await client.get("/workers", headers=bearer("look"))
    await client.post("/flush_cache", headers=bearer("hush"))
    await client.post("/workers", {}, headers=bearer("hush"))
    await client.post("/flush_cache", headers=bearer("look"))
    await client.get("/workers", headers=bearer("guess"))

    assert [(each.principal, each.path, each.outcome) for each in caplog.records] == [
        ("key:1 (Ops)", "/flush_cache", "success"),
        ("key:1 (Ops)", "/workers", "failed"),
        ("key:2 (Wall)", "/flush_cache", "denied"),
        ("", "/workers", "denied"),
    ]


async def test_keys_in_files_change_without_a_restart(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("herder.core.reloader.POLL_SECS", 0.02)
    tenants, admins = tmp_path / "tenants", tmp_path / "admins"
    tenants.write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n acme : old # theirs\r\n")
    admins.write_text("1:Ops:Admin:old:admin")
    client = await rig.gateway(tenant_api_key_file=str(tenants), control_plane_api_keys_file=str(admins))

    async def opened(expected):
        tries = [("/v1/models", "old"), ("/v1/models", "new"), ("/workers", "old:admin"), ("/workers", "")]
        return [
            (await client.get(path, headers=bearer(key))).status != 401 for path, key in tries
        ] == expected

    assert await opened([True, False, True, False])
    tenants.write_text("acme:new\n")
    await eventually(lambda: opened([False, True, True, False]))
    tenants.write_text("a typo, which must not keep an admin's key in force")
    admins.write_text("")
    await eventually(lambda: opened([False, True, False, False]))
    tenants.write_text("")
    await eventually(lambda: opened([False] * 4))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"control_plane_api_keys": ("1:Ops:root:hush",)}, "ID:NAME:ROLE:KEY.* entry 1"),
        ({"control_plane_api_keys": ("1:Ops:admin:hush",), "tenant_api_key": ("a:hush",)}, "same key"),
        ({"tenant_api_key_file": "/nonexistent/keys"}, "/nonexistent/keys"),
        ({"jwt_issuer": "https://id.example"}, "both --jwt-issuer and --jwt-audience"),
        ({"jwt_issuer": "http://id.example", "jwt_audience": "a"}, "https://"),
        ({"cors_allowed_origins": ("example.com",)}, "origins like"),
        ({"tls_key_path": "key.pem"}, "needs --tls-cert-path"),
        ({"tls_cert_path": __file__}, "not a PEM certificate"),
    ],
)
async def test_a_mistaken_setting_is_named_and_no_key_is_shown(rig, settings, cause):
    with pytest.raises(SetupError, match=cause) as failure:
        await rig.gateway(**settings)
    assert "hush" not in str(failure.value)
