"""Files that are read again when they change."""

import pytest

from herder.core.errors import SetupError
from herder.core.reloader import Reloader
from tests.server.rig import eventually


@pytest.mark.parametrize("error", [SetupError("Too many open files"), ValueError("unforeseen")])
async def test_a_failed_load_is_reported_once_and_tried_again(rig, tmp_path, monkeypatch, caplog, error):
    monkeypatch.setattr("herder.core.reloader.POLL_SECS", 0.01)
    (path := tmp_path / "keys").write_text("old")
    failures, used, reloader = [], [], Reloader()

    def load():
        if failures:
            raise failures.pop()
        return path.read_text()

    rig.stack.push_async_callback(reloader.close)
    reloader.watch([str(path)], load, used.append)
    await reloader.start()
    failures += [error] * 3
    path.write_text("newer")
    await eventually(lambda: len(used) == 2, 5)

    assert (used, caplog.text.count("stays in use")) == (["old", "newer"], 1)
