import bz2
import contextlib
import gzip
import json
import lzma

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from herder.core.errors import SetupError
from herder.sim.load import trace_files
from herder.sim.load.traces import Conversations, read_trace
from tests.sim.load.samples import LOG, conversation, growing, jsonl, request, write

SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-le"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "empty lines": lambda text: ("\n" + text.replace("\n", " \n\t\n ")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


def facts(requests):
    return [
        (r.time, r.prompt_tokens, r.output_tokens, r.blocks.ids.tolist(), r.blocks.shared) for r in requests
    ]


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, save):
    (path := tmp_path / "trace").write_bytes(save(jsonl([LOG[1], LOG[0], LOG[2]])))
    assert facts(read_trace(path).requests) == [
        (0.0, 1100, 160, [0, 1, 2], 1),
        (0.5, 1024, 1, [0, 3], 1),
        (2.0, 2048, 9000, [0, 1, 4, 5], 1),
    ]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_conversation_reads_the_same_however_it_was_saved(tmp_path, save, indent):
    document = conversation(request([1, 2, 3, 4, 5]), request([1, 2, 9], out=7, think=3))
    (path := tmp_path / "trace").write_bytes(save(json.dumps(document, indent=indent) + "\n"))
    (turns,) = read_trace(path).conversations
    assert facts(turns) == [(0, 325, 32, [1, 2, 3, 4, 5], 4), (3, 197, 7, [1, 2, 9], 2)]


def test_nested_requests_take_their_place_with_a_prefix_of_their_own(tmp_path):
    inner = {"type": "subagent", "tool_tokens": 64, "requests": [request([7, 8]), request([7, 8, 9])]}
    path = write(tmp_path / "a.json", conversation(request([1, 2]), inner, request([1, 2, 3])))
    (turns,) = read_trace(path).conversations
    assert [(turn.blocks.ids[-1], turn.blocks.prefix_kind, turn.blocks.shared) for turn in turns] == [
        (2, 0, 2),
        (8, 1, 1),
        (9, 1, 1),
        (3, 0, 2),
    ]


def test_a_folder_gives_its_conversations_in_order_and_skips_other_files(tmp_path):
    write(tmp_path / "b.JSONL", growing(2), growing(3))
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(jsonl([growing(1)]).encode()))
    for name in ("LICENSE", "._a.json", "notes.txt"):
        (tmp_path / name).write_text("not a trace")
    assert [len(turns) for turns in read_trace(tmp_path).conversations] == [1, 2, 3]


def test_block_ids_may_be_signed_or_unsigned_hashes(tmp_path):
    path = write(tmp_path / "t", LOG[1] | {"hash_ids": [-2, 2**64 - 1]})
    assert read_trace(path).requests[0].blocks.ids.tolist() == [2**64 - 2, 2**64 - 1]


@pytest.mark.parametrize("line_number", [1, 5])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"timestamp": 0, "input_length": 5', "not valid JSON"),
        ("input_length,timestamp", "not valid JSON"),
        ('{"timestamp": NaN}', "column 15: not valid JSON"),
        ("[1]", "Expected `object`"),
        ('{"timestamp": 0, "input_length": 5, "hash_ids": [1]}', "output_length"),
        (json.dumps(LOG[0] | {"input_length": -1}), "input_length"),
        (json.dumps(LOG[0] | {"timestamp": "inf"}), "timestamp"),
        (json.dumps(LOG[0] | {"hash_ids": [0, "x", 2]}), r"hash_ids\[1\]"),
        (json.dumps(LOG[0] | {"hash_ids": [0]}), "1 `hash_ids` do not fit a prompt of 1100 tokens"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, line, cause, line_number):
    before = "" if line_number == 1 else jsonl(LOG) + "\n"
    (path := tmp_path / "log.jsonl").write_text(before + line + "\n" + jsonl(LOG), newline="\r\n")
    with pytest.raises(SetupError, match=rf"log\.jsonl, line {line_number}\b.*{cause}"):
        read_trace(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"requests": [\n{"in": 1,,}\n]}', r"t\.json, line 3, column 10: not valid JSON"),
        (jsonl([growing(), conversation({"in": 64})]), r"t\.json, line 2: .*`out`.*requests\[0\]"),
        (jsonl([conversation(request([1], out="x"))]), r"t\.json, line 1: .*requests\[0\]\.out"),
        (jsonl([growing() | {"hash_id_scope": "global"}]), "hash_id_scope"),
        (jsonl([conversation()]), "holds no request"),
        ("\n", "holds no request"),
    ],
)
def test_a_malformed_conversation_is_named(tmp_path, text, message):
    (path := tmp_path / "t.json").write_text(text)
    with pytest.raises(SetupError, match=message):
        read_trace(path)


def test_unreadable_paths_are_named(tmp_path, monkeypatch):
    with pytest.raises(SetupError, match="missing: No such file"):
        read_trace(tmp_path / "missing")
    with pytest.raises(SetupError, match=r"holds no \.json"):
        read_trace(tmp_path)
    (cut := tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(jsonl(LOG).encode())[:-12])
    with pytest.raises(SetupError, match=r"cut\.jsonl\.gz: Compressed file ended"):
        read_trace(cut)
    log = write(tmp_path / "a.jsonl", *LOG)
    with pytest.raises(SetupError, match="name its file rather than the folder"):
        read_trace(tmp_path)
    monkeypatch.setattr(trace_files, "MAX_BYTES", 100)
    with pytest.raises(SetupError, match="over 100 bytes"):
        read_trace(log)


@settings(max_examples=150)
@given(
    st.sampled_from([jsonl(LOG), jsonl([growing(1)])]),
    st.integers(0, 250),
    st.integers(0, 9),
    st.binary(max_size=4),
)
def test_damage_never_gives_a_traceback(tmp_path_factory, text, place, removed, inserted):
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(text.encode()[:place] + inserted + text.encode()[place + removed :])
    with contextlib.suppress(SetupError):
        trace = read_trace(path)
        assert trace.conversations if isinstance(trace, Conversations) else trace.requests
