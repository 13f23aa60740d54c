"""The built-in encoder's Encode call: an item goes as a job whose prompt holds nothing else."""

import uuid

import msgspec

from herder.core.errors import WorkerError
from herder.core.handoff import Rendezvous
from herder.core.job import Job
from herder.core.media import MediaItem
from herder.core.prompt import pack_ids
from herder.core.request import Sampling


def encode_job(item: MediaItem) -> Job:
    """The item keeps its offset, by which the worker's errors name it."""
    ids = pack_ids([item.placeholder_token ^ 1]) * (item.span.offset + item.span.length)
    for run in item.ranges:
        ids[run.offset : run.offset + run.length] = pack_ids([item.placeholder_token]) * run.length
    return Job(id=f"encode-{uuid.uuid4().hex}", ids=ids, sampling=Sampling(), media=(item,))


def read_rendezvous(replies: list[bytes]) -> Rendezvous:
    try:
        return msgspec.json.decode(b"".join(replies), type=Rendezvous)
    except msgspec.DecodeError:
        raise WorkerError("The encoder did not say where the embeddings are") from None
