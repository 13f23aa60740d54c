"""The request that `herder serve` tries, and then prints."""

import trustme

from herder.cli.welcome import welcome, working_example
from herder.settings.commands import ServeSettings
from tests.server.rig import eventually, open_rig


async def test_an_example_is_found_behind_a_private_certificate_and_a_file_of_keys(tmp_path):
    certificate, keys = tmp_path / "server.pem", tmp_path / "keys"
    trustme.CA().issue_cert("gateway.example").private_key_and_cert_chain_pem.write_to_path(certificate)
    keys.write_text("# tenant:key\n\nacme: key-acme\n")
    settings = {"tls_cert_path": str(certificate), "tenant_api_key_file": str(keys)}
    key = ServeSettings(**settings).client_key
    assert key == "key-acme"

    async with open_rig() as rig:
        client = await rig.gateway(await rig.worker(), wait=False, **settings)
        # While the worker becomes ready, the first example can fail and the second work.
        await eventually(lambda: working_example(client.url, "sim", key))
        example = await working_example(client.url, "sim", key)

    text = welcome(client.url, "sim", example, needs_key=True)
    assert f"curl -k {client.url}/v1/chat/completions" in text
    assert key not in text
