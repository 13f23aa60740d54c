"""A part's file, from its `data:` URL or from the web, and the hash of its bytes."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from blake3 import blake3

from herder.core.request import MediaRef
from herder.media.data_urls import is_data_url, read_data_url
from herder.media.errors import BadMedia
from herder.media.fetch import Fetcher
from herder.settings.media import MediaSettings

HASHED_ON_LOOP = 2**20
"""About 0.3 ms."""
REMEMBERED_URLS = 8192


class File(NamedTuple):
    data: bytes
    digest: bytes


class Sources:
    """Hashes are cryptographic, since caches here and in workers serve all tenants."""

    def __init__(self, settings: MediaSettings, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._limits = {
            "image": settings.mm_image_max_input_bytes,
            "video": settings.mm_video_max_input_bytes,
            "audio": settings.mm_audio_max_input_bytes,
        }
        self._digests: OrderedDict[bytes, bytes] = OrderedDict()
        """A file's, by that of a data URL that holds it."""

    async def read_unless(self, ref: MediaRef, known: Callable[[bytes], bool]) -> File:
        """The file's data is empty if `known` takes the digest that its data URL had before."""
        if not is_data_url(ref.url):
            data = await self._fetcher.fetch(ref.url, ref.modality, self._limits[ref.modality])
            return _file(data) if len(data) <= HASHED_ON_LOOP else await asyncio.to_thread(_file, data)
        url = ref.url
        key = _text_digest(url) if len(url) <= HASHED_ON_LOOP else await asyncio.to_thread(_text_digest, url)
        if (digest := self._digests.get(key)) and known(digest):
            self._digests.move_to_end(key)
            return File(b"", digest)
        file = await asyncio.to_thread(self._unpack, ref)
        self._digests[key] = file.digest
        if len(self._digests) > REMEMBERED_URLS:
            self._digests.popitem(last=False)
        return file

    async def read(self, ref: MediaRef) -> File:
        return await self.read_unless(ref, lambda digest: False)

    def _unpack(self, ref: MediaRef) -> File:
        return _file(read_data_url(ref.url, ref.modality, self._limits[ref.modality]))


def _file(data: bytes) -> File:
    if not data:
        raise BadMedia("the file is empty")
    return File(data, blake3(data).digest())


def _text_digest(text: str) -> bytes:
    hasher = blake3()
    for start in range(0, len(text), HASHED_ON_LOOP):
        hasher.update(text[start : start + HASHED_ON_LOOP].encode(errors="surrogatepass"))
    return hasher.digest()
