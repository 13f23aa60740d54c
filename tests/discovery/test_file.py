import asyncio
import json
import os

import pytest

from herder.fleet.discovery import file
from herder.fleet.discovery.file import parse_workers
from tests.discovery.fleets import additions, until_answering, until_fleet, until_logged
from tests.server.rig import HELLO, events_of, streamed_text

SAMPLE = """\
{
  "version": 1,
  "workers": [
    {"id": "a", "url": "grpc://gpu1:50051", "worker_type": "prefill", "bootstrap_port": 8998},
    {"url": "http://gpu2:8000", "model_id": "Modèle"}
  ]
}
"""
SAVED = {
    "plain": SAMPLE.encode(),
    "byte order mark": SAMPLE.encode("utf-8-sig"),
    "UTF-16": SAMPLE.encode("utf-16"),
    "UTF-16, big end first, with no mark": SAMPLE.encode("utf-16-be"),
    "CRLF": SAMPLE.replace("\n", "\r\n").encode(),
    "empty lines and tabs": ("\n\n" + SAMPLE.replace("\n", "\n\t\n")).encode(),
    "one line": SAMPLE.replace("\n", "").encode(),
    "keys in capitals": SAMPLE.replace("url", "URL").replace("workers", "Workers").encode(),
    "values in capitals": SAMPLE.replace("prefill", "Prefill").replace("grpc://gpu", "GRPC://GPU").encode(),
    "spaces in the text": SAMPLE.replace('"prefill"', '" prefill "').replace('"url"', '"url "').encode(),
    "numbers as text": SAMPLE.replace("8998", '"8998"').replace(": 1,", ': "1",').encode(),
    "numbers with a point": SAMPLE.replace("8998", "8998.0").replace(": 1,", ": 1.0,").encode(),
    "empty fields": SAMPLE.replace('"model_id"', '"id": "", "worker_type": null, "model_id"').encode(),
    "a client's base URL": SAMPLE.replace(":8000", ":8000/v1/").encode(),
}


def listing(*workers):
    records = [worker if isinstance(worker, dict) else {"url": worker.url} for worker in workers]
    return json.dumps({"version": 1, "workers": records}).encode()


@pytest.mark.parametrize("form", SAVED)
def test_a_file_means_the_same_however_it_is_saved(form):
    specs = [found.spec for found in parse_workers(SAVED[form])]

    assert [(spec.url, spec.worker_type, spec.bootstrap_port, spec.model_id) for spec in specs] == [
        ("grpc://gpu1:50051", "prefill", 8998, None),
        ("http://gpu2:8000", "regular", None, "Modèle"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_no_half_written_file_passes_for_a_list(encoding):
    data = SAMPLE.strip().encode(encoding)
    for length in range(len(data)):
        with pytest.raises(ValueError, match=r"empty|line \d+|UTF-8"):
            parse_workers(data[:length])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \r\n", "it is empty"),
        (b"\xef\xbb\xbf\r\n", "it is empty"),
        (SAMPLE.encode("cp1252"), "save the file as UTF-8"),
        (SAMPLE.replace("}\n  ]", "},\n  ]").encode(), r"not JSON.*line \d"),
        (b"http://gpu1:8000\nhttp://gpu2:8000\n", "not JSON"),
        (b'["http://gpu1:8000"]', "Expected `object`"),
        (b'{"version": 2, "workers": []}', "version"),
        (b'{"version": 1}', "missing required field `workers`"),
        (b'{"version": 1, "workers": [], "Workers": []}', "stands twice"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * file.MAX_BYTES + listing(), "larger than 8 MiB"),
        (listing({"id": "a"}), "worker 1: .*`url`"),
        (listing({"url": "gpu1:1"}, {"url": "gpu2"}), "worker 2: .*HOST:PORT"),
        (listing({"url": "gpu1:1", "worker-type": "decode"}), "unknown field.*worker_type"),
        (listing({"url": "gpu1:1", "worker_type": "decoder"}), "decoder.*choose from.*prefill"),
        (listing({"url": "gpu1:1", "worker_type": "prefill", "bootstrap_port": 0}), "bootstrap_port"),
        (listing({"url": "gpu1:1@0"}), "--dp-aware"),
        (listing({"url": "gpu1:1"}, {"url": "http://GPU1:1/"}), "workers 1 and 2 have the same address"),
        (listing({"url": "gpu1:1", "id": 7}, {"url": "gpu2:1", "id": "7"}), "the same id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        parse_workers(data)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "workers.json"


@pytest.fixture
def following(rig, path, monkeypatch):
    monkeypatch.setattr(file, "POLL_SECS", 0.02)
    # Longer than any test waits, so that each change must be noticed as one.
    settings = {"discovery_check_interval_secs": 3600, "history_backend": "memory"}
    return lambda: rig.gateway(discovery_provider="file", discovery_file=str(path), **settings)


def in_place(path, data):
    path.write_bytes(data)


def by_renaming(path, data):
    path.with_suffix(".new").write_bytes(data)
    path.with_suffix(".new").replace(path)


def as_a_config_map(path, data):
    version = path.with_name(f"..{os.urandom(4).hex()}")
    version.mkdir()
    (version / path.name).write_bytes(data)
    path.with_name("..next").symlink_to(version.name)
    path.with_name("..next").replace(path.with_name("..data"))
    if not path.is_symlink():
        path.symlink_to(f"..data/{path.name}")


@pytest.mark.parametrize("save", [in_place, by_renaming, as_a_config_map])
async def test_the_fleet_follows_the_file(rig, path, following, caplog, save):
    kept, old, new = await rig.worker("http"), await rig.worker("http"), await rig.worker("grpc")
    client = await following()
    await until_logged(caplog, f"Cannot read {path}: No such file")

    save(path, listing(kept, old))
    await until_fleet(client, kept, old)
    save(path, listing(new, kept))
    await until_fleet(client, kept, new)
    await until_answering(client)
    save(path, listing())
    await until_fleet(client)

    assert await additions(client) == 3


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "not JSON"),
        (lambda path: path.write_bytes(listing({"url": "no port"})), "workers: worker 1: "),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    ],
    ids=["emptied", "half written", "mistyped", "deleted", "a pipe"],
)
async def test_a_spoiled_file_leaves_the_workers_in_place(rig, path, following, caplog, spoil, cause):
    first, second = await rig.worker("http"), await rig.worker("http")
    path.write_bytes(listing(first))
    client = await following()
    await until_fleet(client, first)

    spoil(path)
    await until_logged(caplog, cause)
    assert (await client.chat()).status == 200
    by_renaming(path, listing(first, second))

    await until_fleet(client, first, second)
    assert await additions(client) == 2
    assert await client.metric("smg_discovery_snapshot_errors_total", source="file") > 0
    assert "Discovery works again" in caplog.text


async def test_a_worker_that_is_struck_out_finishes_its_stream(rig, path, following):
    worker = await rig.worker("http")
    path.write_bytes(listing(worker))
    client = await following()
    await until_fleet(client, worker)
    worker.hold(after=2)
    stream = asyncio.create_task(client.chat(stream=True, max_tokens=8))
    await worker.called(sent=2)

    by_renaming(path, listing())
    await client.until_statuses("draining")
    worker.release()

    assert streamed_text(events_of((await stream).raw)) == worker.expected(HELLO, 8)
    await until_fleet(client)


async def test_an_edit_keeps_the_worker_and_a_new_id_replaces_it(rig, path, following):
    worker = await rig.worker("http")
    path.write_bytes(listing({"url": worker.url, "id": "first"}))
    client = await following()
    (listed,) = await until_fleet(client, worker)
    await client.send("PATCH", f"/workers/{listed['id']}", {"labels": {"zone": "b"}})

    by_renaming(path, listing({"url": worker.url, "id": "first", "model_id": "renamed"}))
    await until_answering(client, model="renamed")
    assert (await until_fleet(client, worker))[0]["labels"]["zone"] == "b"

    by_renaming(path, listing({"url": worker.url, "id": "second"}))
    await client.until_metric("smg_discovery_registrations_total", 2)
    assert "zone" not in (await until_fleet(client, worker))[0]["labels"]


async def test_a_listed_worker_stays_drained_but_not_deleted(rig, path, following):
    drained, deleted = await rig.worker("http"), await rig.worker("http")
    path.write_bytes(listing(drained, deleted))
    client = await following()
    first, second = await until_fleet(client, drained, deleted)

    await client.post(f"/workers/{first['id']}/drain")
    await client.send("DELETE", f"/workers/{second['id']}")

    await client.until_metric("smg_discovery_registrations_total", 3)
    await client.until_statuses("draining", "ready")


async def test_a_change_that_leaves_no_trace_is_found_on_the_interval(rig, path, monkeypatch):
    monkeypatch.setattr(file.WorkerFile, "_stamp", lambda self: (1,))
    first, second = await rig.worker("http"), await rig.worker("http")
    path.write_bytes(listing(first))
    client = await rig.gateway(
        discovery_provider="file", discovery_file=str(path), discovery_check_interval_secs=0.05
    )
    await until_fleet(client, first)

    by_renaming(path, listing(second))

    await until_fleet(client, second)
