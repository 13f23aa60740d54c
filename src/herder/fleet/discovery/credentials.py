"""Opens connections to a Kubernetes API server, with the credentials of the moment."""

import asyncio
import os
import ssl
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

import aiohttp
import msgspec
from msgspec import Meta, Struct, field

from herder.core.errors import SetupError

PLUGIN_SECS = 30
MAX_EVENT_BYTES = 4 * 2**20
"""Above the largest object that Kubernetes stores."""

HttpUrl = Annotated[str, Meta(pattern=r"^https?://([^\s/]+@)?([\w.-]+|\[[^\s/]+\])(:\d{1,5})?(/\S*)?$")]


class Cluster(Struct, rename="kebab"):
    server: HttpUrl
    certificate_authority: str | None = None
    certificate_authority_data: bytes | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: HttpUrl | None = None


class Variable(Struct):
    name: str
    value: str


class Plugin(Struct, rename="camel"):
    """A command that prints credentials, as the hosted clusters' tools do."""

    api_version: str
    command: str
    args: list[str] | None = None
    env: list[Variable] | None = None


class User(Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: bytes | None = None
    client_key: str | None = None
    client_key_data: bytes | None = None
    exec: Plugin | None = None


class Access(Struct):
    cluster: Cluster
    user: User


class _Issued(Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str = ""
    client_key_data: str = ""


class _PluginOutput(Struct):
    status: _Issued


async def open_session(access: Access) -> aiohttp.ClientSession:
    """Reads the files anew, since tokens and certificates rotate. Raises `SetupError`."""
    try:
        token, context = await asyncio.to_thread(_load, access)
    except OSError as error:
        raise _unusable(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=context),
        headers={"Authorization": f"Bearer {token}"} if token else {},
        proxy=access.cluster.proxy_url,
        read_bufsize=MAX_EVENT_BYTES,
    )


def _unusable(cause: str) -> SetupError:
    return SetupError(f"Cannot load the Kubernetes credentials: {cause}")


def _load(access: Access) -> tuple[str, ssl.SSLContext]:
    user = _run(access.user.exec) if access.user.exec else access.user
    token = _read(user.token_file).decode("utf-8-sig", "replace") if user.token_file else user.token or ""
    if not (token := token.strip()).isprintable():
        raise _unusable("the token is not one line of text")
    return token, _tls_context(access.cluster, user)


def _tls_context(cluster: Cluster, user: User) -> ssl.SSLContext:
    # Not the default context, whose strict checks in Python 3.13 refuse older clusters' authorities.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if cluster.insecure_skip_tls_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif cluster.certificate_authority_data or cluster.certificate_authority:
        authority = cluster.certificate_authority_data or _read(cluster.certificate_authority)
        try:
            context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            raise _unusable("the certificate-authority holds no PEM certificate") from None
    else:
        context.load_default_certs()
    if certificate := user.client_certificate_data or _read(user.client_certificate):
        with tempfile.NamedTemporaryFile() as file:  # `ssl` takes a key only from a file.
            file.write(certificate + b"\n" + (user.client_key_data or _read(user.client_key)))
            file.flush()
            try:
                context.load_cert_chain(file.name, password="")
            except ssl.SSLError:
                raise _unusable("the client-certificate and client-key are no unencrypted PEM pair") from None
    return context


def _read(path: str | None) -> bytes:
    return Path(path).read_bytes() if path else b""


def _run(plugin: Plugin) -> User:
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": {"interactive": False}}
    variables = {variable.name: variable.value for variable in plugin.env or ()}
    variables["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    failed = f"The Kubernetes credential plugin {plugin.command}"
    try:
        done = subprocess.run(
            [plugin.command, *(plugin.args or ())],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PLUGIN_SECS,
        )
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())[-500:]
            raise SetupError(f"{failed} ended with status {done.returncode}: {said}")
        issued = msgspec.json.decode(done.stdout, type=_PluginOutput).status
    except subprocess.TimeoutExpired:
        raise SetupError(f"{failed} did not finish within {PLUGIN_SECS} s") from None
    except msgspec.DecodeError as error:
        raise SetupError(f"{failed} printed no ExecCredential: {error}") from None
    if not (issued.token or issued.client_certificate_data):
        raise SetupError(f"{failed} gave neither a token nor a certificate")
    return User(
        token=issued.token,
        client_certificate_data=issued.client_certificate_data.encode(),
        client_key_data=issued.client_key_data.encode(),
    )
