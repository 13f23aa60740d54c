import pytest

from tests.worker.client import start
from tests.worker.models import Reference, write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture
async def worker(tiny):
    async with start(tiny) as worker:
        yield worker
