import json

from anthropic.types import Message
from hypothesis import given
from hypothesis import strategies as st

from herder.api.collector import Collector
from herder.api.messages.dialect import MessagesDialect
from herder.api.upstream.messages_stream import MessagesReader
from herder.core.call import Call
from herder.core.events import REASONING, TEXT, Finish, PartKind, PartStart, PromptEcho, Usage
from tests.api.responses.legality import parse_stream
from tests.server.messages.agent import HELLO, assemble

USAGE = Usage(1000, 7, 896, 2)
CALL = PartStart(PartKind.TOOL_CALL, "c1", "read")
DIALECT = MessagesDialect()

texts = st.text(min_size=1, max_size=6) | st.sampled_from(["\0", "\n\nevent: message_stop\ndata: {}\n\n"])
arguments = st.dictionaries(texts, texts, max_size=2).map(lambda value: list(json.dumps(value)))
parts = st.tuples(st.sampled_from([TEXT, REASONING]), st.lists(texts, min_size=1, max_size=3)) | st.tuples(
    st.just(CALL), arguments
)
finishes = st.sampled_from([Finish("stop"), Finish("stop", ";"), Finish("length"), Finish("content_filter")])


class Written(list):
    def write(self, events):
        self.append(events)

    def send(self, body, status=200):
        self.append(body)


def play(parts, finish, cut=False, **fields):
    output = Written()
    sink = DIALECT.parse(json.dumps(HELLO | fields).encode()).sink(Call(id="msg_1"), output)
    sink.heartbeat()
    sink.begin(0, PromptEcho())
    for start, pieces in parts:
        sink.open(0, start)
        for piece in pieces:
            sink.delta(0, piece)
            sink.heartbeat()
        sink.close(0)
    if cut:
        sink.open(0, CALL)
        sink.delta(0, '{"path":"a')
        sink.close(0, complete=False)
    sink.finish(0, finish)
    sink.end(USAGE)
    return output


@given(st.lists(parts, max_size=4), finishes, st.booleans(), st.sampled_from(["summarized", "omitted"]))
def test_every_stream_is_legal_and_agrees_with_the_whole_reply(parts, finish, cut, display):
    thinking = {"type": "adaptive", "display": display}

    (body,) = play(parts, finish, cut, thinking=thinking)
    stream = b"".join(play(parts, finish, cut, thinking=thinking, stream=True))

    whole = json.loads(body)
    assert assemble(stream.decode()) == whole
    assert len(Message.model_validate(whole).content) == len(parts) + cut
    assert not cut or whole["stop_reason"] in ("max_tokens", "refusal")
    assert DIALECT.read_usage(body) == USAGE


@given(st.lists(parts, max_size=4), finishes, st.integers(1, 5))
def test_the_watch_forwards_a_stream_unchanged_and_sees_its_end(parts, finish, batch):
    writes, watch = play(parts, finish, stream=True), DIALECT.watch(None)

    for at in range(0, len(writes), batch):
        assert not watch.finished
        events = b"".join(writes[at : at + batch])
        assert watch.scan(events) == events

    assert (watch.finished, watch.failed, watch.usage()) == (True, False, USAGE)


def test_the_watch_drops_an_end_that_has_no_stop_reason():
    watch = DIALECT.watch(None)
    *content, _ = play([(TEXT, ["a", "b"])], Finish("stop"), stream=True)

    kept = watch.scan(b"".join(content) + b'event: message_stop\ndata: {"type":"message_stop"}\n\n')

    assert (parse_stream(kept.decode())[-1]["type"], watch.finished) == ("content_block_stop", False)
    assert watch.usage().completion_tokens == 2


@given(st.lists(parts, max_size=4), finishes, st.sampled_from([b"\n", b"\r\n"]))
def test_a_stream_is_read_back_as_the_events_that_made_it(parts, finish, newline):
    answers = []
    collector = Collector(Written(), 1, lambda each, usage: answers.extend(each), None)
    reader = MessagesReader(None, collector)

    reader.feed(b"".join(play(parts, finish, stream=True)).replace(b"\n", newline))
    collector.end(reader.usage())

    for kind in PartKind:
        said = "".join("".join(pieces) for start, pieces in parts if start.kind is kind)
        # Blank text between calls is not worth a part.
        assert "".join(answers[0].text(kind).split()) == "".join(said.split())
    assert (reader.finished, reader.usage()) == (True, USAGE)
    assert (answers[0].finish.reason == "length") == (finish.reason == "length")
