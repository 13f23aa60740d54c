import re
from pathlib import Path

import pytest
import trustme

import herder
from herder.core.errors import SetupError
from herder.core.paths import user_path
from herder.net.tls import client_context
from herder.settings.config_file import read_text


def test_a_tilde_is_expanded_as_a_shell_does(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    assert user_path("~/keys") == Path("/home/ada/keys")
    assert user_path("~no-such-user/keys") == Path("~no-such-user/keys")


def test_certificates_may_lie_under_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    context = client_context("h2", ["~/ca.pem"], "~/own.pem", "~/own.pem")
    assert "trustme" in str(context.get_ca_certs())


def test_a_file_of_an_unknown_user_is_reported_as_missing():
    with pytest.raises(SetupError, match=r"~no-such-user/h\.yaml: No such file"):
        read_text("~no-such-user/h.yaml")


def test_no_source_uses_the_methods_that_raise_for_an_unknown_user():
    sources = Path(herder.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(r"\.(expanduser|home)\(\)", path.read_text())] == []
