"""Drives a dialect as the gateway does, and reads its bytes back through the official SDK."""

import json

import httpx2
import openai
import pytest
from hypothesis import strategies as st

from herder.api.dialects import GENERATION_DIALECTS
from herder.core.call import Call
from herder.core.errors import InvalidRequest
from herder.core.events import REASONING, TEXT, Finish, PartKind, PartStart, PromptEcho, TokenLogprob, Usage

LEAST = {
    "chat": {"messages": [{"role": "user", "content": "hi"}]},
    "completions": {"prompt": "hi"},
    "generate": {"text": "hi"},
}
DIALECTS = {dialect.name: dialect for dialect in GENERATION_DIALECTS if dialect.name in LEAST}
USAGE = Usage(prompt_tokens=1000, completion_tokens=7, cached_tokens=896, reasoning_tokens=2)
PROMPT = PromptEcho(ids=(5, 6), cached_tokens=1, text="hi")


def parse(dialect, **fields):
    return DIALECTS[dialect].parse(json.dumps({"model": "m", **LEAST[dialect], **fields}).encode())


def outcome(read, *args, **fields):
    try:
        return read(*args, **fields)
    except InvalidRequest as error:
        return error


def refusal(read, *args, **fields):
    with pytest.raises(InvalidRequest) as caught:
        read(*args, **fields)
    assert caught.value.status == 400
    return caught.value


class Recording:
    def __init__(self):
        self.writes = []
        self.body = None

    def write(self, events):
        assert self.body is None
        assert events.endswith(b"\n\n")
        self.writes.append(events)

    def send(self, body, status=200, content_type="application/json"):
        assert self.body is None
        assert not self.writes
        self.body = body

    @property
    def stream(self):
        return b"".join(self.writes)

    @property
    def chunks(self):
        lines = self.stream.split(b"\n")
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    @property
    def json(self):
        return json.loads(self.body)

    def client(self):
        """An SDK client whose every request is answered with what was recorded."""
        kind = "text/event-stream" if self.body is None else "application/json"

        def answer(request):
            return httpx2.Response(200, content=self.body or self.stream, headers={"content-type": kind})

        transport = httpx2.MockTransport(answer)
        return openai.OpenAI(
            base_url="http://127.0.0.1/v1", api_key="-", http_client=httpx2.Client(transport=transport)
        )


def play(dialect, events, **fields):
    """`events` are a sink method's name and its arguments. Ids and logprobs are sent only if asked for."""
    exchange = parse(dialect, **fields)
    request = exchange.request
    output = Recording()
    # The id is the client's choice, and must not be taken for part of a template.
    sink = exchange.sink(Call(id='id-%b"\0'), output)
    assert not output.writes
    unwanted = {"token_ids": not request.decoding.token_ids, "logprobs": request.sampling.logprobs is None}
    for name, *arguments in events:
        if not unwanted.get(name):
            getattr(sink, name)(*arguments)
    return output


def part(start, *texts, complete=True):
    return [("open", 0, start), *(("delta", 0, text) for text in texts), ("close", 0, complete)]


def answer(*events, finish=None, prompt=PROMPT):
    return [("begin", 0, prompt), *events, ("finish", 0, finish or Finish("stop")), ("end", USAGE)]


def tool_call(name, call_id="call_1"):
    return PartStart(PartKind.TOOL_CALL, call_id, name)


EVERY_KIND = (TEXT, REASONING, tool_call("f"))
TRICKY_TEXT = st.text(min_size=1, max_size=6) | st.sampled_from(
    ["[DONE]", "\n\ndata: [DONE]\n\n", '"error":{}', '"finish_reason":"stop"', "%b%", "\0", "\\", "\u2028"]
)


@st.composite
def scripts(draw, starts=EVERY_KIND):
    """A number of choices, and legal events for them, interleaved."""
    queues = []
    for choice in range(draw(st.integers(1, 3))):
        events = [("begin", choice, PROMPT)]
        tokens = 0

        def token(text, choice=choice):
            entry = TokenLogprob(len(text), text.encode(), -0.5, (TokenLogprob(1, b"\xff", -0.25),))
            return [("token_ids", choice, [entry.id]), ("logprobs", choice, [entry])]

        for start in draw(st.lists(st.sampled_from(starts), max_size=3)):
            events.append(("open", choice, start))
            for text in draw(st.lists(TRICKY_TEXT, max_size=3)):
                events += [*token(text), ("delta", choice, text)]
                tokens += 1
            events.append(("close", choice, draw(st.booleans())))
        reason = draw(st.sampled_from(["stop", "length"]))
        matched = draw(st.sampled_from([None, ";", 0])) if reason == "stop" else None
        events += [*token("</s>"), ("finish", choice, Finish(reason, matched, tokens + 1))]
        queues.append(events)
    turns = [choice for choice, events in enumerate(queues) for _ in events]
    draw(st.randoms(use_true_random=True)).shuffle(turns)
    return len(queues), [("heartbeat",), *(queues[choice].pop(0) for choice in turns), ("end", USAGE)]
