import pytest

from tests.media.checkpoints import write_qwen


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The options of a worker that takes images."""
    return {"tokenizer": write_qwen(tmp_path_factory.mktemp("qwen")), "vision": True}
