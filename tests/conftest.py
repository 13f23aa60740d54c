import asyncio
import importlib.util
import logging
import os
import signal
import uuid
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.event_loops import InterruptiblePolicy

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

pytest.register_assert_rewrite(
    "tests.interop.scenarios", "tests.interop.qwen_media", "tests.server.split.fleets"
)
# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Triton reads this when it is first imported, which `transformers` does.
os.environ["TRITON_INTERPRET"] = "1"
asyncio.set_event_loop_policy(InterruptiblePolicy())

# Not even imported by `--quick`: they need PyTorch or a peer, or test the tools rather than the gateway.
NOT_QUICK = ("interop", "sim", "worker", "server/split/test_capability_table.py", "test_soak.py")
# Starting a gateway is most of such a test's time, so `--quick` takes one in so many of each file's.
GATEWAY_SAMPLE = 8


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run the subset of `make quick`")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and any(collection_path == Path(__file__).parent / n for n in NOT_QUICK):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    gateways = Counter()

    def is_quick(item):
        if item.get_closest_marker("slow"):
            return False
        if "rig" not in item.fixturenames:
            return True
        gateways[item.path] += 1
        return gateways[item.path] % GATEWAY_SAMPLE == 1

    kept = dict.fromkeys(filter(is_quick, items))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    # Captured logs may hold lone surrogates, which xdist cannot send.
    report.sections = [(name, text.encode(errors="replace").decode()) for name, text in report.sections]
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"A skip fails in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def session_data_folder(tmp_path_factory):
    """Keeps the history of gateways that outlive a test out of the user's own data folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True)
def data_folder(session_data_folder):
    """Each test, with its subprocesses, has a data folder of its own, which is made only if it is used."""
    folder = Path(os.environ["XDG_DATA_HOME"], uuid.uuid4().hex)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def log_levels_are_put_back():
    """A level that is left behind would hide another test's records."""
    yield
    loggers = logging.root.manager.loggerDict
    left = {name for name, one in loggers.items() if name.startswith("herder.") and getattr(one, "level", 0)}
    for name in left:
        logging.getLogger(name).setLevel(logging.NOTSET)
    assert not left


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("HERDER_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no public test data at {folder}; set HERDER_TEST_DATA")
    return folder


def download(model):
    from huggingface_hub import snapshot_download

    files = {
        "allow_patterns": ["*.json", "*.safetensors", "*.txt"],
        "ignore_patterns": ["onnx/*", "openvino/*"],
    }
    try:
        return Path(snapshot_download(model, **files))
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def smollm():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def minilm():
    return download("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def nixl_on_loopback():
    """Over TCP, as between two machines. Subprocesses inherit it."""
    if not importlib.util.find_spec("nixl_cu12"):
        pytest.skip("NIXL is not installed: pip install --no-deps nixl-cu12")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_NET_DEVICES", "lo")
        patch.setenv("UCX_TLS", "tcp,self")
        yield


@pytest.fixture
async def rig():
    from tests.server.rig import open_rig

    async with open_rig() as rig:
        yield rig


@pytest.fixture(params=["grpc", "http"])
def protocol(request):
    return request.param


@pytest.fixture
def start(tmp_path):
    """Starts `herder` commands, and kills what is left of them when the test ends."""
    from tests.cli.commands import Running

    started = []

    def start(*argv, **options):
        started.append(Running(tmp_path / f"output-{len(started)}.txt", *argv, **options))
        return started[-1]

    yield start
    for running in started:
        running.close()
