import pytest
import trustme


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """An authority, and the `tls` option of a worker that it vouches for."""
    authority, folder = trustme.CA(), tmp_path_factory.mktemp("tls")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "chain.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return authority, (folder / "chain.pem", folder / "key.pem")
