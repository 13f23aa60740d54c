"""TLS towards workers, and from clients."""

import ssl
from collections.abc import Sequence
from typing import Self

from herder.core.errors import SetupError
from herder.core.paths import user_path
from herder.core.reloader import Reloader


def client_context(
    protocol: str, ca_paths: Sequence[str] = (), cert_path: str | None = None, key_path: str | None = None
) -> ssl.SSLContext:
    """Trusts the system's authorities and `ca_paths`, and offers `protocol` by ALPN. Reads files."""
    context = ssl.create_default_context()
    context.set_alpn_protocols([protocol])
    for path in ca_paths:
        try:
            context.load_verify_locations(user_path(path))
        except OSError as error:
            raise SetupError(f"Cannot load the CA certificate {path}: {error.strerror}") from None
    if key_path and not cert_path:
        raise SetupError("--client-key-path needs --client-cert-path")
    if cert_path:
        try:
            _load_chain(context, cert_path, key_path)
        except OSError as error:
            raise SetupError(f"Cannot load the client certificate {cert_path}: {error.strerror}") from None
    return context


class ServerTls:
    """Each handshake is handed over to the latest certificate, so that a reload disturbs none."""

    def __init__(self) -> None:
        self.context = self._latest = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.sni_callback = lambda connection, *_: setattr(connection, "context", self._latest)

    @classmethod
    def of(cls, cert_path: str | None, key_path: str | None, reloader: Reloader) -> Self | None:
        if not cert_path:
            if key_path:
                raise SetupError("--tls-key-path needs --tls-cert-path")
            return None
        tls = cls()
        reloader.watch([cert_path, key_path], lambda: _server_context(cert_path, key_path), tls._use)
        return tls

    def _use(self, context: ssl.SSLContext) -> None:
        self._latest = context


def _server_context(cert_path: str, key_path: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        _load_chain(context, cert_path, key_path)
    except OSError as error:
        cause = (
            "they are not a PEM certificate and its unencrypted key"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise SetupError(f"Cannot load --tls-cert-path {cert_path} with its key: {cause}") from None
    return context


def _load_chain(context: ssl.SSLContext, cert_path: str, key_path: str | None) -> None:
    context.load_cert_chain(user_path(cert_path), user_path(key_path) if key_path else None, password="")
