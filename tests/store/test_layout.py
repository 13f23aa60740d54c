"""`--schema-config`, on real databases."""

import json
import re
import sqlite3
from contextlib import closing

import pytest

from herder.core.errors import InvalidRequest, SetupError
from herder.settings.storage import StorageSettings
from herder.store import link
from herder.store.backend import Key
from herder.store.backends import store_for
from herder.store.layout import COLUMNS
from herder.store.layout_file import read_layout
from herder.store.records import State
from tests.store.samples import CALL, LASTING, items, kept, on, save, save_chain
from tests.store.servers import PATIENCE

SQL = ("sqlite", "postgres")
SECTIONS = dict(
    zip(("responses", "conversation_item_links", "conversations", "conversation_items"), COLUMNS, strict=True)
)
TYPICAL = """\
# Stored history
auto_migrate: true

responses:
  table: Answers
  columns:
    previous_response_id: parent
    raw_response: payload
  skip_columns: [safety_identifier, model]
  extra_columns:
    region: {sql_type: varchar(16), default_value: é-west}
conversations:
  table: chats
"""


@pytest.fixture(autouse=True)
def patient_start(monkeypatch):
    monkeypatch.setattr(link, "START_WAIT_SECS", PATIENCE)


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "schema.yaml"
        text = json.dumps(content) if isinstance(content, dict) else content
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return str(path)

    return write


@pytest.fixture
def sql(request, backend, storage):
    """Runs statements, and gives the last one's rows as psql prints them."""

    def run(script):
        if backend == "postgres":
            return request.getfixturevalue("postgres_server").sql(storage["postgres_db_url"], script)
        with closing(sqlite3.connect(storage["history_path"], isolation_level=None)) as db:
            results = [db.execute(statement).fetchall() for statement in script.split("; ")]
        return "\n".join("|".join(map(str, row)) for row in results[-1])

    return run


@pytest.fixture
def tables(backend, sql):
    listing = {
        "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table'",
        "postgres": """SELECT replace(schemaname || '_' || tablename, 'public_', '') FROM pg_tables
            WHERE schemaname NOT IN ('pg_catalog', 'information_schema')""",
    }
    return lambda: {re.sub(r"_[0-9a-f]{8}$", "_#", name) for name in sql(listing[backend]).split()}


async def use_every_operation(store):
    await save_chain(store, "a", "b")
    await store.create_response(CALL, "cut", b"1", [])
    assert await store.get_state(CALL, "cut") is State.RUNNING
    await store.database.renew([Key(CALL.tenant, "cut")], -1)
    assert await store.get_state(CALL, "cut") is State.ORPHANED
    assert await store.finish_response(CALL, "cut", b"2", [], events=[b"event"])
    assert await store.get_events(CALL, "cut") == [b"event"]
    found = await store.get_response(CALL, "b")
    assert (found.parent_id, found.body, found.output) == ("a", b'"done"', items("b-out"))
    assert [turn.input for turn in await store.chain(CALL, "b")] == [items("a-in"), items("b-in")]

    for id in ("c", "gone"):
        await store.create_conversation(CALL, id, b"1", items(f"{id}1"))
    await store.append_items(CALL, "c", items("c2", "c3"))
    with pytest.raises(InvalidRequest):
        await store.append_items(CALL, "c", items("c2"))
    await store.update_conversation(CALL, "c", b"2")
    await store.delete_item(CALL, "c", "c3")
    await store.delete_conversation(CALL, "gone")
    await store.delete_response(CALL, "b")
    assert (await store.get_conversation(CALL, "c")).body == b"2"
    assert (await store.list_items(CALL, "c", after="c1")).items == items("c2")
    assert [await store.get_item(CALL, "c", "c1")] == items("c1")
    wanted = ["a-out", "b-out", "c2", "c3", "gone1"]
    assert set(await store.find_items(CALL, wanted)) == {"a-out", "c2"}

    await store.database.sweep(3600, 100)
    assert await kept(store, "a") == ["a"]
    await store.database.sweep(-1, 100)
    assert (await kept(store, "a", "cut"), await store.find_items(CALL, wanted)) == ([], {})


@on(*SQL)
@pytest.mark.parametrize("names", ["distinct", "reserved"])
async def test_every_table_and_column_can_be_renamed(open_store, file, backend, sql, tables, names):
    reserved = "select order value depth line key from table user group where 1".split()  # noqa: SIM905
    layout = {"owner": "Team"}
    for number, (section, own) in enumerate(SECTIONS.items()):
        new = reserved[number:] if names == "reserved" else [f"{each}_{number}" for each in COLUMNS[own]]
        layout[section] = {"table": f"t{number}", "columns": dict(zip(COLUMNS[own], new, strict=False))}
    if backend == "postgres":
        sql("CREATE SCHEMA team")

    await use_every_operation(await open_store(schema_config=file(layout)))
    assert tables() == {"team_t0", "team_t1", "team_t2", "team_t3", "team_herder_schema_#"}


@on(*SQL)
async def test_a_typical_file_names_what_an_operator_queries(open_store, file, sql):
    await save_chain(await open_store(schema_config=file(TYPICAL)), "a", "b")
    assert sql("SELECT id, parent, region, length(payload) FROM answers WHERE id = 'b'") == "b|a|é-west|6"
    assert await kept(await open_store(schema_config=file(TYPICAL)), "a", "b") == ["a", "b"]


@on(*SQL)
@pytest.mark.parametrize("section", SECTIONS)
async def test_an_extra_column_is_added_later_and_its_value_stays_text(open_store, file, sql, section):
    await open_store()
    value = '\\\'); DROP TABLE herder_responses; -- $1 ?2 {now} tenant "id"'
    extra = {
        "note": {"sql_type": "text", "default_value": value},
        "rank": {"sql_type": "INTEGER", "default_value": 7},
        "tags": {"sql_type": "JSON", "default_value": {"a": [1]}},
        "seen": {"sql_type": "timestamp with time zone"},
    }
    store = await open_store(schema_config=file({section: {"extra_columns": extra}}))
    await save(store, "a")
    await store.create_conversation(CALL, "c", b"1", items("i"))
    query = f"SELECT note, rank + 1, tags FROM {SECTIONS[section]} WHERE seen IS NULL LIMIT 1"
    assert sql(query) == value + '|8|{"a":[1]}'


@on(*SQL)
@pytest.mark.parametrize("section", SECTIONS)
@pytest.mark.parametrize("beside_herder", [False, True])
async def test_a_table_that_another_program_made_is_left_alone(
    open_store, file, sql, tables, section, beside_herder
):
    """Even one that has every column that Herder would look for."""
    columns = ", ".join(f"{column} TEXT" for column in COLUMNS[SECTIONS[section]])
    sql(f"CREATE TABLE theirs ({columns}); INSERT INTO theirs (id) VALUES ('kept')")
    if beside_herder:
        await open_store()
    before = tables(), sql("SELECT * FROM theirs")
    layout = {each: {"table": each} for each in SECTIONS}
    layout[section] = {"table": "Theirs", "extra_columns": {"note": {"sql_type": "TEXT"}}}

    with pytest.raises(SetupError, match=r"has a table theirs that Herder did not make.*--schema-config"):
        await open_store(schema_config=file(layout))
    assert (tables(), sql("SELECT * FROM theirs")) == before


@on(*SQL)
async def test_a_column_is_renamed_by_the_operator_and_not_by_herder(open_store, file, sql):
    await save(await open_store(), "a")
    path = file("responses: {columns: {input: asked}}")
    with pytest.raises(SetupError, match="herder_responses has no column asked"):
        await open_store(schema_config=path)
    sql("ALTER TABLE herder_responses RENAME COLUMN input TO asked")
    assert (await (await open_store(schema_config=path)).get_response(CALL, "a")).input == items("a-in")


@on(*SQL)
async def test_without_auto_migrate_the_operator_gets_the_statements(open_store, file, sql, tables):
    path = file(TYPICAL.replace("true", "false"))
    with pytest.raises(SetupError, match=r"^auto_migrate is false") as refusal:
        await open_store(schema_config=path)
    assert not tables()
    sql(str(refusal.value).partition("run: ")[2])
    await use_every_operation(await open_store(schema_config=path))


@on("postgres")
@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("owner: nobody", 'schema "nobody" does not exist'),
        ("responses: {extra_columns: {a: {sql_type: CLOB}}}", 'type "clob" does not exist'),
        ("responses: {extra_columns: {a: {sql_type: INT, default_value: x}}}", 'for type integer: "x"'),
        ("responses: {columns: {id: xmin}}", '"xmin" conflicts'),
    ],
)
async def test_what_postgres_refuses_stops_the_start(open_store, file, tables, layout, cause):
    with pytest.raises(SetupError, match=f"--schema-config.*{cause}"):
        await open_store(schema_config=file(layout))
    assert not tables()


@on(*LASTING)
async def test_layouts_on_one_database_share_nothing(open_store, file, backend, sql):
    if backend == "postgres":
        sql("CREATE SCHEMA red")
    stores = [
        await open_store(),
        await open_store(schema_config=file("owner: red")),
        await open_store(schema_config=file({each: {"table": f"my_{each}"} for each in SECTIONS})),
    ]
    for number, store in enumerate(stores):
        await save(store, f"r{number}")
    for number, store in enumerate(stores):
        assert await kept(store, "r0", "r1", "r2") == [f"r{number}"]
        await use_every_operation(store)


@on("redis")
async def test_redis_keys_open_with_the_owner_and_are_never_smgs(open_store, file, server):
    with server.client() as client:
        client.hset("App:response:acme:a", "id", "theirs")
        store = await open_store(schema_config=file("owner: App\nconversations: {table: chat}"))
        await save(store, "a")
        await store.create_conversation(CALL, "c", b"1")
        keys = {re.sub("_[0-9a-f]{8}:", "_#:", key.decode()) for key in client.scan_iter()}
        assert {"App:herder_#:response:acme:a", "App:herder_#:chat:acme:c", "App:herder_#:schema"} < keys
        assert [key for key in keys if not key.startswith("App:herder_#:")] == ["App:response:acme:a"]
        assert client.hgetall("App:response:acme:a") == {b"id": b"theirs"}


@on("redis")
async def test_without_auto_migrate_old_keys_are_not_migrated(open_store, file, server, monkeypatch):
    path = file("auto_migrate: no")
    await save(await open_store(schema_config=path), "a")
    monkeypatch.setattr("herder.store.redis.backend.MIGRATIONS", ("", "redis.call('SET', 'herder:new', 1)"))
    with pytest.raises(SetupError, match="version 1 and needs 2, but auto_migrate is false"):
        await open_store(schema_config=path)
    with server.client() as client:
        assert not client.exists("herder:new")


@pytest.mark.parametrize(
    "saved",
    [
        TYPICAL.encode("utf-8-sig"),
        TYPICAL.replace("\n", "\r\n").encode("utf-16"),
        "\n\n---\n" + TYPICAL.replace("\n", "  \r\n\r\n"),
        TYPICAL.replace("table:", "Table:").replace("auto_migrate: true", "Auto-Migrate: YES"),
        TYPICAL.replace("raw_response", "RAW_RESPONSE") + "owner:\nversion: 0\nconversation_items:\n",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(file, saved):
    layout = read_layout(file(TYPICAL), has_columns=True)
    assert layout.tables["herder_responses"].columns == {"parent_id": "parent", "body": "payload"}
    assert read_layout(file(saved), has_columns=True) == layout


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("\nversion: 3", "line 2: version counts SMG's migrations"),
        ("respones: {}", "respones is not a key of the file; did you mean responses"),
        ("responses: {tabel: x}", "tabel is not a key of responses"),
        ("owner: a.b", "owner must be a name"),
        ("responses: {table: 'x\"; DROP TABLE y'}", "table must be a name"),
        (f"responses: {{table: {'x' * 57}}}", "table must be a name of up to 56"),
        ("responses: {table: x}\nconversations: {table: X}", "conversations cannot use the table x"),
        ("responses: {table: herder_conversations}", "responses cannot use the table"),
        ("responses: {columns: {id: 'a b'}}", "id must be a name"),
        ("responses: {columns: {model: m}}", "model cannot be renamed"),
        ("responses: {columns: {inptu: m}}", "unknown column 'inptu'; did you mean input"),
        ("responses: {columns: {id: tenant}}", "two columns named tenant"),
        ("responses: {columns: {body: a, raw_response: b}}", "renames the column body a second time"),
        ("conversations: {skip_columns: [metadata]}", "names metadata, which Herder cannot do without"),
        ("responses: {extra_columns: {ID: {sql_type: TEXT}}}", "two columns named id"),
        ("responses: {extra_columns: {'a\"': {sql_type: TEXT}}}", "must be a name"),
        ("responses: {extra_columns: {a: {}}}", "sql_type is missing"),
        ("responses: {extra_columns: {a: {sql_type: 'TEXT, DROP COLUMN id'}}}", "a type alone"),
        ("responses: {extra_columns: {a: {sql_type: TEXT REFERENCES theirs}}}", "a type alone"),
        ("responses: {extra_columns: {a: {sql_type: VARCHAR(2), default_value: abc}}}", "does not fit"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(file, layout, message):
    with pytest.raises(SetupError, match=message):
        store_for(StorageSettings(schema_config=file(layout)))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("responses: {columns: {id: a}}", "columns has no meaning in Redis"),
        ("responses: {extra_columns: {a: {sql_type: TEXT}}}", "extra_columns has no meaning in Redis"),
        ("responses: {table: item}", "two kinds of keys one name"),
    ],
)
def test_what_redis_cannot_honour_is_refused(file, layout, message):
    pytest.importorskip("redis")
    redis = {"history_backend": "redis", "redis_url": "redis://127.0.0.1"}
    with pytest.raises(SetupError, match=message):
        store_for(StorageSettings(schema_config=file(layout), **redis))


def test_a_file_for_a_backend_without_names_is_pointed_out(file, caplog):
    store_for(StorageSettings(history_backend="memory", schema_config=file(TYPICAL)))
    assert "--schema-config has no effect with --history-backend memory" in caplog.text
