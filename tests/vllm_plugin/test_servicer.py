"""The plugin around a stand-in for vLLM's servicer. `tests/interop/test_vllm_media.py` has the real one."""

import grpc
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import vllm_engine_pb2_grpc as stubs

from herder.vllm_plugin import register
from tests.engines.media_rig import LISTENING, adapter_for, item


class Servicer(stubs.VllmEngineServicer):
    def __init__(self):
        self.pixels = []

    async def GetModelInfo(self, request, context):
        return pb.GetModelInfoResponse(model_path="model", is_generation=True, supports_vision=True)

    async def GetServerInfo(self, request, context):
        return pb.GetServerInfoResponse()

    async def Generate(self, request, context):
        self.pixels += [batch.pixel_values.inline for batch in (request.mm_inputs, *request.extra_mm_inputs)]
        yield pb.GenerateResponse(complete={"finish_reason": "length"})


@pytest.fixture
async def serve(monkeypatch):
    monkeypatch.setattr(stubs, "add_VllmEngineServicer_to_server", stubs.add_VllmEngineServicer_to_server)
    server, servicer = grpc.aio.server(), Servicer()

    async def serve(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        register()
        register()
        stubs.add_VllmEngineServicer_to_server(servicer, server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        return servicer, adapter_for(f"grpc://127.0.0.1:{port}", "rdma", **LISTENING)

    yield serve
    await server.stop(None)


@pytest.mark.slow
@pytest.mark.usefixtures("nixl_on_loopback")
async def test_it_advertises_the_pull_and_hands_over_the_bytes(serve):
    servicer, connecting = await serve(SMG_MM_PIXEL_RDMA="1")
    items = item(1), item(2, modality="video", place=1)

    async with connecting as adapter:
        await adapter.send(*items)

    assert (adapter.info.runtime, adapter.info.labels["supports_rdma_pull"]) == ("vllm", "true")
    assert adapter.info.capabilities.prompt_logprobs
    assert servicer.pixels == [each.encoder_input.tensor("float32").data for each in items]
    assert (adapter.count("smg_mm_tensors_total", "remote"), adapter.fallbacks()) == (2, 0)


@pytest.mark.parametrize("variables", [{}, {"SMG_MM_PIXEL_RDMA": "1", "SMG_MM_TENSOR_TRANSPORT": "inline"}])
async def test_it_changes_nothing_unless_asked(serve, variables):
    original = stubs.add_VllmEngineServicer_to_server

    _, connecting = await serve(**variables)

    async with connecting as adapter:
        assert "supports_rdma_pull" not in adapter.info.labels
    assert stubs.add_VllmEngineServicer_to_server is original
