import openai
import pytest

from herder.api.multipart import Form
from herder.core.errors import InvalidRequest

SPEECH = ("speech.wav", b"one two three")
FORM = "multipart/form-data; boundary=b"
FILE = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nhi\r\n'


def field(name, value):
    return b"--b\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n" % (name, value)


@pytest.fixture
async def worker(rig):
    return await rig.worker("http", tasks=["transcribe"])


@pytest.fixture
async def client(rig, worker):
    return await rig.gateway(worker, model_alias=("whisper-1=sim",), retry_initial_backoff_ms=1)


def transcribe(client, **options):
    return client.openai.audio.transcriptions.create(**{"model": "whisper-1", "file": SPEECH} | options)


async def test_the_form_is_relayed_under_the_workers_name_for_the_model(client, worker):
    audio = bytes(range(256)) * 400 + b"\r\n--\r\n\r\n"

    await transcribe(client, file=("a.wav", audio), language="fr", prompt="é", extra_body={"top_k": 3})

    assert worker.calls[0].request == {
        "model": "sim",
        "file": audio,
        "language": "fr",
        "prompt": "é",
        "top_k": "3",
    }
    assert (await transcribe(client)).text == "one two three"
    assert await transcribe(client, response_format="text") == "one two three"


async def test_a_form_may_leave_the_model_out(client, worker):
    body = b"a preamble\r\n" + FILE + b"--b--"

    reply = await client.post("/v1/audio/transcriptions", body, headers={"content-type": FORM})

    assert (reply.data["text"], worker.calls[0].request["model"]) == ("hi", "sim")


async def test_a_stream_is_retried_before_its_first_event(client, worker):
    worker.die_after(0)

    chunks = [chunk.model_dump() async for chunk in await transcribe(client, stream=True)]

    assert [each["choices"][0]["delta"]["content"] for each in chunks] == ["one", " two", " three", ""]
    assert len(worker.calls) == 2


async def test_openais_events_and_their_usage(client, worker):
    worker.say_raw(
        b'data: {"type":"transcript.text.delta","delta":"Hi"}\n\n',
        b'data: {"type":"transcript.text.done","text":"Hi","usage":{"input_tokens":7,"output_tokens":2}}\n\n',
    )

    events = [event async for event in await transcribe(client, stream=True)]

    assert (events[0].delta, events[1].text) == ("Hi", "Hi")
    assert await client.metric("smg_router_tokens_total", endpoint="transcriptions", token_type="input") == 7


@pytest.mark.parametrize(
    "cut",
    [
        lambda worker: worker.die_after(2),
        lambda worker: worker.end_after(2, done=True),
        lambda worker: worker.end_after(4),  # A finish reason may end only one piece of the recording.
        lambda worker: worker.fail(500, after=2),
    ],
)
async def test_a_cut_stream_never_looks_finished(client, worker, cut):
    cut(worker)
    stream = await transcribe(client, stream=True)

    with pytest.raises(openai.APIError):
        _ = [chunk async for chunk in stream]

    assert (len(worker.calls), await client.loads()) == (1, [0])


async def test_a_client_that_leaves_frees_the_worker(client, worker):
    worker.hold(after=1)
    stream = await transcribe(client, stream=True)
    assert await client.loads() == [1]

    await stream.close()

    await worker.idle()
    await client.until_loads(0)
    assert worker.calls[0].aborted


async def test_bad_forms_are_refused_by_cause(client, worker):
    for content_type, body, cause in (
        ("application/json", b"{}", "multipart/form-data"),
        ("multipart/form-data", FILE + b"--b--", "boundary"),
        (FORM, FILE, "cut off"),
        (FORM, field(b"model", b"sim") + b"--b--", "'file'"),
        (FORM, field(b"file", b"") + b"--b--", "empty"),
        (FORM, FILE + field(b"model", b"sim") + field(b"model", b"other") + b"--b--", "more than once"),
        (FORM, FILE + field(b"model", b"\xff") + b"--b--", "UTF-8"),
        (FORM, FILE + field(b"stream", b"perhaps") + b"--b--", "'stream'"),
        (FORM, b"--b\r\n\r\nhi\r\n--b--", "no name"),
        (FORM, FILE + field(b"x", b"") * 256 + b"--b--", "more than 256 fields"),
    ):
        reply = await client.post("/v1/audio/transcriptions", body, headers={"content-type": content_type})
        assert (reply.status, cause in reply.data["error"]["message"]) == (400, True), reply.raw
    assert not worker.calls


def test_every_cut_of_a_form_is_refused():
    body = field(b"model", b"m") + FILE + b"--b--"
    assert Form(body, FORM).size("file") == 2

    for end in range(len(body)):
        with pytest.raises(InvalidRequest):
            Form(body[:end], FORM)
