import pytest


@pytest.fixture
async def scene(rig):
    from tests.agent.rig import open_scene

    return await open_scene(rig)


@pytest.fixture(params=[False, True], ids=["whole", "stream"])
def stream(request):
    return request.param
