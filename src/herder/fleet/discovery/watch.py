"""Lists the pods of one role, and follows their changes."""

import asyncio
import contextlib
import logging
import random
import re
import time
from collections.abc import AsyncIterator

import aiohttp
import msgspec
from msgspec import Struct, field

from herder.core.errors import SetupError
from herder.core.handoff import Role
from herder.fleet.discovery.credentials import Access, open_session
from herder.fleet.discovery.findings import Findings, Found
from herder.fleet.discovery.kubeconfig import find_access
from herder.fleet.discovery.pods import Pod, PodReader
from herder.settings.gateway import GatewaySettings
from herder.settings.values import quoted

log = logging.getLogger(__name__)

PAGE_PODS = 250
WATCH_SECS = 60
"""The server ends each watch then, so a connection that died silently is noticed soon after."""
SLACK_SECS = 15
FIRST_RETRY_SECS = 0.2
LAST_RETRY_SECS = 10.0
GONE = 410


class _PageMetadata(Struct):
    version: str = field(name="resourceVersion")
    next: str = field(default="", name="continue")


class _Page(Struct):
    metadata: _PageMetadata
    items: list[Pod] | None


class _Event(Struct):
    type: str
    object: msgspec.Raw


class _Status(Struct):
    code: int
    message: str = ""


class _Refusal(Exception):
    def __init__(self, status: _Status) -> None:
        super().__init__(f"{status.code} {status.message[:500]}")
        self.code = status.code


async def pod_watches(settings: GatewaySettings, findings: Findings) -> list["PodWatch"]:
    """One for each role, so that the server leaves out every other pod."""
    reader, namespace = PodReader(settings), settings.service_discovery_namespace
    if namespace and not re.fullmatch("[a-z0-9-]{1,63}", namespace):
        raise SetupError(f"--service-discovery-namespace takes one namespace's name, not {quoted(namespace)}")
    access = await asyncio.to_thread(find_access, settings.kubeconfig)
    await (await open_session(access)).close()  # Credentials that cannot be loaded stop the start.
    log.info("Watching pods in %s at %s", namespace or "all namespaces", access.cluster.server)
    return [PodWatch(access, namespace, reader, role, findings) for role in reader.selectors]


class PodWatch:
    def __init__(
        self, access: Access, namespace: str | None, reader: PodReader, role: Role, findings: Findings
    ) -> None:
        self._access = access
        self._reader = reader
        self._role = role
        self._findings = findings
        scope = f"/namespaces/{namespace}" if namespace else ""
        self._url = f"{access.cluster.server.rstrip('/')}/api/v1{scope}/pods"
        self._selector = ",".join(f"{key}={value}" for key, value in reader.selectors[role].items())
        self._version = ""

    async def follow(self) -> None:
        pause, resume = FIRST_RETRY_SECS, False
        while True:
            started = time.monotonic()
            try:
                async with await open_session(self._access) as session:
                    if not resume:
                        await self._list(session)
                    await self._watch(session)
                resume = True
            except (_Refusal, SetupError, aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
                # A server that comes back may have lost the history, or been restored to before it.
                resume = False
                self._report(error)
            if time.monotonic() - started >= min(WATCH_SECS, LAST_RETRY_SECS):
                pause = FIRST_RETRY_SECS
            # Replicas must not all return to a recovering server at once.
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, LAST_RETRY_SECS)

    async def _list(self, session: aiohttp.ClientSession) -> None:
        """Only a whole list counts: part of one would drain the rest."""
        pods: dict[str, list[Found]] = {}
        token = ""
        while True:
            async with self._get(session, {"limit": PAGE_PODS, "continue": token}) as response:
                page = msgspec.json.decode(await response.read(), type=_Page)
            pods |= {pod.metadata.uid: self._reader.workers(pod, self._role) for pod in page.items or ()}
            if not (token := page.metadata.next):
                break
        self._version = page.metadata.version
        self._findings.replace(self._role, pods)

    async def _watch(self, session: aiohttp.ClientSession) -> None:
        query: dict[str, str | int] = {
            "watch": "true",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": WATCH_SECS,
        }
        async with self._get(session, query) as response:
            self._findings.succeeded(self._role)
            async for line in response.content:
                self._apply(msgspec.json.decode(line, type=_Event))

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            raise _Refusal(msgspec.json.decode(event.object, type=_Status))
        pod = msgspec.json.decode(event.object, type=Pod)
        self._version = pod.metadata.resource_version
        if event.type != "BOOKMARK":
            workers = [] if event.type == "DELETED" else self._reader.workers(pod, self._role)
            self._findings.update(self._role, pod.metadata.uid, workers)

    @contextlib.asynccontextmanager
    async def _get(
        self, session: aiohttp.ClientSession, query: dict[str, str | int]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with session.get(
            self._url,
            params=query | {"labelSelector": self._selector},
            server_hostname=self._access.cluster.tls_server_name,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(WATCH_SECS + SLACK_SECS, connect=SLACK_SECS),
        ) as response:
            if response.status != 200:
                try:
                    status = msgspec.json.decode(await response.read(), type=_Status)
                except msgspec.DecodeError:
                    status = _Status(response.status, response.reason or "")
                raise _Refusal(status)
            yield response

    def _report(self, error: Exception) -> None:
        server = f"The Kubernetes API at {self._access.cluster.server}"
        if isinstance(error, msgspec.DecodeError):
            self._findings.failed(self._role, "invalid", f"{server} sent something other than pods: {error}")
            return
        if isinstance(error, _Refusal):
            if error.code == GONE:
                log.info("The watch of %s pods has expired; listing them again", self._role)
                return
            advice = {401: ". It refuses the credentials", 403: ". Grant `list` and `watch` on pods"}
            problem = f"{server} answers {error}{advice.get(error.code, '')}"
        elif isinstance(error, SetupError):
            problem = str(error)
        else:
            problem = f"{server} cannot be reached: {str(error) or 'it timed out'}"
        self._findings.failed(self._role, "unreadable", problem)
