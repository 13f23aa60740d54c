"""Reads the two trace formats: Mooncake's request logs, and coding agents' conversations."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from herder.core.errors import SetupError
from herder.sim.load.prompts import MAX_TOKENS, BlockIds, Blocks
from herder.sim.load.trace_files import find_files, read_text

T = TypeVar("T")
Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Time = Annotated[float, Meta(ge=0, le=1e18)]

MOONCAKE_BLOCK_SIZE = 512
SYNTAX_ERROR = re.compile(r"JSON is malformed: (.*) \(byte (\d+)\)")


class Recorded(Struct, frozen=True):
    time: float
    """Seconds: since the first request in a log, or since the previous answer in a conversation."""
    blocks: Blocks
    prompt_tokens: int
    output_tokens: int


class RequestLog(Struct, frozen=True):
    name: str
    requests: list[Recorded]


class Conversations(Struct, frozen=True):
    name: str
    conversations: list[list[Recorded]]


Trace = RequestLog | Conversations


class _LogLine(Struct):
    timestamp: Time
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int]


class _Entry(Struct):
    """A request, or a sub-agent with requests of its own."""

    prompt_tokens: Tokens | None = field(default=None, name="in")
    out: Tokens | None = None
    hash_ids: list[int] | None = None
    think_time: Annotated[float, Meta(le=1e18)] | None = None
    requests: "list[_Entry] | None" = None
    tool_tokens: Tokens = 0
    system_tokens: Tokens = 0


class _Conversation(Struct):
    requests: list[_Entry]
    block_size: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = 64
    hash_id_scope: Literal["local"] = "local"
    tool_tokens: Tokens = 0
    system_tokens: Tokens = 0


def read_trace(path: Path) -> Trace:
    """Reads a request log, a conversation, or a folder of conversations."""
    files = find_files(path)
    conversations = []
    for file in files:
        text = read_text(file)
        if re.match(rb"\s*\[\s*\{", text):
            raise SetupError(f"{file}: it is a JSON array; write one object a line, as `jq -c '.[]'` does")
        if b'"requests"' in text:
            conversations += _read_conversations(text, file)
        elif len(files) == 1:
            return _read_log(text, file)
        else:
            raise SetupError(
                f'{file}: it has no "requests" list, so it is not a conversation; '
                "to replay a request log, name its file rather than the folder"
            )
    if not any(conversations):
        raise SetupError(f"{path}: the trace holds no request")
    return Conversations(path.resolve().name, [turns for turns in conversations if turns])


def _read_log(text: bytes, file: Path) -> RequestLog:
    lines = []
    for number, source in _lines(text):
        line = _decode(source, _LogLine, file, number)
        _check_blocks(line.hash_ids, line.input_length, MOONCAKE_BLOCK_SIZE, _where(file, number))
        lines.append(line)
    if not lines:
        raise SetupError(f"{file}: the trace holds no request")
    lines.sort(key=lambda line: line.timestamp)
    ids = [_pack(line.hash_ids) for line in lines]
    shared = min(_matching(each, ids[0]) for each in ids)
    requests = [
        Recorded(
            (line.timestamp - lines[0].timestamp) / 1000,
            Blocks(each, MOONCAKE_BLOCK_SIZE, shared),
            line.input_length,
            line.output_length,
        )
        for line, each in zip(lines, ids, strict=True)
    ]
    return RequestLog(file.name, requests)


def _read_conversations(text: bytes, file: Path) -> list[list[Recorded]]:
    lines = _lines(text)
    documents = lines if len(lines) == 1 or _is_json(lines[0][1]) else [(None, text)]
    conversations = []
    for number, source in documents:
        conversation = _decode(source, _Conversation, file, number)
        turns = _flatten(conversation, conversation.block_size, 0, _where(file, number), "$")
        conversations.append(list(turns))
    return conversations


def _flatten(
    agent: _Conversation | _Entry, block_size: int, depth: int, where: str, path: str
) -> Iterator[Recorded]:
    """An agent waits for its sub-agents, so their requests take their place in its sequence."""
    prefix = None
    for index, entry in enumerate(agent.requests or ()):
        place = f"{path}.requests[{index}]"
        if entry.requests is not None:
            yield from _flatten(entry, block_size, depth + 1, where, place)
            continue
        if entry.prompt_tokens is None or entry.out is None or entry.hash_ids is None:
            raise SetupError(f"{where}: a request needs `in`, `out` and `hash_ids` - at `{place}`")
        _check_blocks(entry.hash_ids, entry.prompt_tokens, block_size, f"{where}, `{place}`")
        ids = _pack(entry.hash_ids)
        if prefix is None:
            prefix = ids[: (agent.tool_tokens + agent.system_tokens) // block_size]
        blocks = Blocks(ids, block_size, _matching(ids, prefix), prefix_kind=depth)
        yield Recorded(max(entry.think_time or 0.0, 0.0), blocks, entry.prompt_tokens, entry.out)


def _lines(text: bytes) -> list[tuple[int, bytes]]:
    return [(number, line) for number, line in enumerate(text.split(b"\n"), 1) if line.strip()]


def _is_json(source: bytes) -> bool:
    try:
        msgspec.json.decode(source, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _decode(source: bytes, shape: type[T], file: Path, line: int | None) -> T:
    """`line` is None for a document that spans the file."""
    try:
        return msgspec.json.decode(source, type=shape, strict=False)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise SetupError(f"{_where(file, line)}: {error}") from None
    except msgspec.DecodeError as error:
        found = SYNTAX_ERROR.fullmatch(str(error))
        cause, offset = (found[1], int(found[2])) if found else ("it ends too soon", len(source.rstrip()))
        *above, start = source[:offset].split(b"\n")
        where = _where(file, line or len(above) + 1)
        raise SetupError(f"{where}, column {len(start) + 1}: not valid JSON: {cause}") from None


def _where(file: Path, line: int | None) -> str:
    return str(file) if line is None else f"{file}, line {line}"


def _check_blocks(ids: list[int], tokens: int, block_size: int, where: str) -> None:
    if not tokens // block_size <= len(ids) <= -(-tokens // block_size):
        raise SetupError(
            f"{where}: {len(ids)} `hash_ids` do not fit a prompt of {tokens} tokens in blocks of {block_size}"
        )


def _pack(ids: list[int]) -> BlockIds:
    try:
        return np.array(ids, np.uint64)
    except OverflowError:
        return np.array([each % 2**64 for each in ids], np.uint64)


def _matching(ids: BlockIds, other: BlockIds) -> int:
    length = min(len(ids), len(other))
    differences = np.flatnonzero(ids[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
