import sys

import pytest

from herder.core.errors import NotFound, SetupError
from herder.settings.parse import parse_settings
from herder.settings.storage import StorageSettings
from herder.store.backends import retention_secs, store_for
from herder.store.sql.sqlite import default_path
from tests.store.samples import CALL, kept, save

DAY = 86_400


def parse(flags):
    return parse_settings(StorageSettings, flags.split(), prog="herder", description="", environ={})


async def test_by_default_history_outlives_the_gateway_in_a_private_file(data_folder):
    first = store_for(parse(""))
    await first.start()
    await save(first, "r")
    modes = {path.name: path.stat().st_mode & 0o077 for path in data_folder.rglob("*")}
    await first.close()

    second = store_for(parse(""))
    assert await kept(second, "r") == ["r"]
    await second.close()
    assert {"herder", "history.sqlite3", "history.sqlite3-wal"} <= set(modes)
    assert set(modes.values()) == {0}
    assert len(list((data_folder / "herder" / "history.sqlite3-owners").iterdir())) == 1


@pytest.mark.parametrize("variable", ["", "relative"])
def test_the_data_folder_is_otherwise_under_the_home(monkeypatch, variable):
    monkeypatch.setenv("XDG_DATA_HOME", variable)
    monkeypatch.setattr(sys, "platform", "linux")
    assert default_path() == "~/.local/share/herder/history.sqlite3"


async def test_none_answers_and_keeps_nothing(data_folder):
    store = store_for(parse("--history-backend none"))
    await store.start()
    await store.create_response(CALL, "r", b"1", [])

    assert not await store.finish_response(CALL, "r", b"2", [])
    for attempt in (store.get_response(CALL, "r"), store.create_conversation(CALL, "c", b"1")):
        with pytest.raises(NotFound, match="--history-backend none"):
            await attempt
    await store.close()
    assert not data_folder.exists()


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ("sqlite", 30 * DAY),
        ("sqlite --history-retention-days 0 --redis-retention-days 3", 0),
        ("postgres", 0),
        ("postgres --history-retention-days 0.5", DAY / 2),
        ("redis", 30 * DAY),
        ("redis --history-retention-days 2", 2 * DAY),
        ("redis --history-retention-days 2 --redis-retention-days -1", 0),
        ("memory", DAY),
        ("memory --history-retention-days 2 --history-memory-retention-secs 0", 0),
    ],
)
def test_retention(flags, seconds):
    assert retention_secs(parse(f"--history-backend {flags}")) == seconds


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("oracle", "must be one of .* not 'oracle'"),
        ("postgres", "needs --postgres-db-url"),
        ("redis", "needs --redis-url"),
        ("postgres --postgres-db-url mysql://u:hunter2@127.0.0.1/d", "--postgres-db-url is not a URL"),
        ("postgres --postgres-db-url postgres://u:hunter2/x@127.0.0.1/d", "--postgres-db-url is not a URL"),
        ("redis --redis-url hunter2@127.0.0.1", "--redis-url is not a URL"),
        ("redis --redis-url redis://:hunter2/x@127.0.0.1", "--redis-url is not a URL"),
        ("redis --redis-url redis://127.0.0.1?hunter2=1", "--redis-url is not a URL"),
        ("redis --redis-url redis://:hunter2@127.0.0.1/db1", "--redis-url must name its database by number"),
        ("redis --redis-url rediss://127.0.0.1/hunter2?db=", "--redis-url must name its database by number"),
        ("redis --redis-url redis://127.0.0.1/1/2", "--redis-url must name its database by number"),
    ],
)
def test_unusable_settings_are_one_line_without_the_password(flags, message):
    with pytest.raises(SetupError, match=message) as refusal:
        store_for(parse(f"--history-backend {flags}"))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("module", "extra", "flag"),
    [("asyncpg", "postgres", "--postgres-db-url"), ("redis", "redis", "--redis-url")],
)
def test_a_missing_driver_names_its_extra(monkeypatch, module, extra, flag):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SetupError, match=rf'{module} is not installed.*pip install "\.\[{extra}\]"$'):
        store_for(parse(f"--history-backend {extra} {flag} {extra}://127.0.0.1"))


def test_a_url_for_another_backend_is_pointed_out(caplog):
    store_for(parse("--redis-url redis://127.0.0.1"))
    assert "--redis-url has no effect without --history-backend redis" in caplog.text


@pytest.mark.parametrize(
    ("url", "number"),
    [
        ("redis://127.0.0.1", 0),
        ("redis://127.0.0.1/", 0),
        ("redis://127.0.0.1/3/", 3),
        ("redis://127.0.0.1/name?db=3", 3),
        ("unix:///absent/redis.sock", 0),
        ("unix:///absent/redis.sock?db=3", 3),
    ],
)
def test_the_ways_to_name_a_redis_database(url, number):
    client = pytest.importorskip("herder.store.redis.client").redis_client(url, "--state-url", 1, 1)
    assert client.get_connection_kwargs().get("db", 0) == number
