"""The vLLM adapter on its own, with items made of noise."""

import contextlib
import hashlib
import uuid

import numpy as np

from herder.core.call import Call
from herder.core.job import Job
from herder.core.media import MediaItem, Span, Tensor
from herder.core.metrics import Metrics
from herder.core.prompt import pack_ids
from herder.core.request import Sampling
from herder.engines.base import Target
from herder.engines.grpc.vllm.engine import VllmGrpc
from herder.engines.urls import parse_worker_url
from herder.net.endpoint import Endpoint
from herder.net.grpc import GrpcChannel
from herder.settings.transport import SenderSettings
from herder.wire.sender import TensorSender
from herder.wire.shm import SHM_FOLDER
from herder.wire.tensors import byte_size

PADS = {"image": 7, "video": 8}
SPAN = 4
LISTENING = {"rdma_listen_ip": "127.0.0.1", "rdma_listen_port": 0}


def tensor_of(array):
    return Tensor(array.dtype.name, array.shape, array.tobytes())


class Noise:
    def __init__(self, shape, seed):
        self.shape = shape
        self.seed = seed
        self.conversions = 0

    def tensor(self, dtype):
        self.conversions += 1
        return Tensor(dtype, self.shape, np.random.default_rng(self.seed).bytes(byte_size(dtype, self.shape)))


def item(seed=0, shape=(64, 1536), modality="image", place=0, **fields):
    """The item in `place` has a separator and then three placeholders."""
    start = 1 + place * SPAN
    grid = {f"{modality}_grid_thw": tensor_of(np.array([[1, shape[0], seed]]))}
    return MediaItem(
        modality=modality,
        hash=hashlib.sha256(f"{seed}{shape}".encode()).hexdigest(),
        encoder_input=Noise(shape, seed),
        placeholder_token=PADS[modality],
        span=Span(start, SPAN),
        ranges=(Span(start + 1, SPAN - 1),),
        **{"flat": True, "side_tensors": grid, "cpu_keys": frozenset(grid)} | fields,
    )


def job_of(*items, max_tokens=2, **fields):
    ids = [20, *(token for each in items for token in (21, *[each.placeholder_token] * (SPAN - 1))), 22]
    sampling = Sampling(max_tokens=max_tokens, ignore_eos=True)
    return Job(id=uuid.uuid4().hex, ids=pack_ids(ids), sampling=sampling, media=items, **fields)


def assert_received(call, *items, dtype="float32"):
    def facts(each, main):
        return each.modality, each.hash, each.span, each.ranges, main.dtype, main.shape, digest(main)

    assert [facts(each, each.encoder_input) for each in call.media] == [
        facts(each, each.encoder_input.tensor(dtype)) for each in items
    ]
    for got, sent in zip(call.media, items, strict=True):
        assert {name: got.side_tensors[name] for name in sent.side_tensors} == sent.side_tensors


def digest(tensor):
    return hashlib.sha256(tensor.data).hexdigest()


def path_of(call):
    return call.request.mm_inputs.pixel_values.WhichOneof("payload")


class Sink:
    def prefilled(self, cached_tokens, prompt_logprobs):
        pass

    def tokens(self, ids, logprobs):
        return True


class Adapter:
    def __init__(self, engine, metrics):
        self.engine = engine
        self.metrics = metrics

    async def send(self, *items, **fields):
        return await self.engine.generate(job_of(*items, **fields), Sink(), Call(id="request"))

    def count(self, name, label=None):
        (counter,) = (each for each in self.metrics.read() if each.name == name)
        return sum(value for labels, value in counter.values.items() if label in (None, *labels))

    def fallbacks(self, reason=None):
        return self.count("herder_mm_tensor_fallbacks_total", reason)

    @property
    def slots(self):
        """None while there is no arena."""
        (gauge,) = (each for each in self.metrics.read() if each.name == "herder_rdma_slots_leased")
        return next((value for _, value in gauge.read()), None)


@contextlib.asynccontextmanager
async def adapter_for(url, mode=None, folder=SHM_FOLDER, **settings):
    metrics, address = Metrics(), parse_worker_url(url)
    sender = TensorSender(SenderSettings(multimodal_tensor_transport=mode, **settings), metrics, folder)
    engine = VllmGrpc(GrpcChannel(Endpoint(address.host, address.port, None)), Target(url=address), sender)
    await sender.start()
    try:
        adapter = Adapter(engine, metrics)
        adapter.info = await engine.describe()
        yield adapter
    finally:
        engine.disconnect()
        await sender.close()
