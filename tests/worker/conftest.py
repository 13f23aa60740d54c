import pytest

from tests.worker.client import start
from tests.worker.models import Reference, write_model
from tests.worker.vision_models import write_idefics3, write_qwen3_vl
from tests.worker.vision_prompts import Tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("qwen3_vl"), write_qwen3_vl)


@pytest.fixture(scope="session")
def idefics(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("idefics3"), write_idefics3)


@pytest.fixture(params=["qwen", "idefics"])
def vision(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def worker(tiny):
    async with start(tiny) as worker:
        yield worker
