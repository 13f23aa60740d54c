"""TLS towards workers."""

import ssl
from collections.abc import Sequence

from herder.core.errors import SetupError


def client_context(
    protocol: str, ca_paths: Sequence[str] = (), cert_path: str | None = None, key_path: str | None = None
) -> ssl.SSLContext:
    """Trusts the system's authorities and `ca_paths`, and offers `protocol` by ALPN. Reads files."""
    context = ssl.create_default_context()
    context.set_alpn_protocols([protocol])
    for path in ca_paths:
        try:
            context.load_verify_locations(path)
        except OSError as error:
            raise SetupError(f"Cannot load the CA certificate {path}: {error.strerror}") from None
    if key_path and not cert_path:
        raise SetupError("--client-key-path needs --client-cert-path")
    if cert_path:
        try:
            context.load_cert_chain(cert_path, key_path, password="")
        except OSError as error:
            raise SetupError(f"Cannot load the client certificate {cert_path}: {error.strerror}") from None
    return context
