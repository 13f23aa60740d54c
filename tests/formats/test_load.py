import io
import os
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from herder.core.errors import SetupError
from herder.core.request import Tool, ToolChoice
from herder.formats import files
from herder.formats.load import load_bundle
from herder.settings.gateway import ModelSettings
from tests.formats.models import EOS, byte_level, chat, load, sentencepiece, write_model

TOOLS = [Tool({"name": "read"})]


def prompt(model, **fields):
    return model.render(chat(**fields))[0].text


def bundle(members, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def test_a_folder_its_file_and_its_bundle_give_one_format(tmp_path):
    folder = write_model(tmp_path / "a")
    packed = bundle({path.name: b"\xef\xbb\xbf" + path.read_bytes() for path in folder.iterdir()})
    same = [load(f" {folder} "), load(folder / "tokenizer.json"), load_bundle(packed, ModelSettings())]
    assert {prompt(model) for model in same} == {"<s><|turn|>user\nHello</s><|turn|>assistant\n"}
    assert len({model.fingerprint for model in same}) == 1
    others = [
        write_model(tmp_path / "b", sentencepiece()),
        write_model(tmp_path / "c", chat_template="x"),
        write_model(tmp_path / "d", bos_token="</s>"),
    ]
    assert len({load(each).fingerprint for each in [folder, *others]}) == 4


def test_defaults_and_eos_come_from_every_file(tmp_path):
    generation = {"eos_token_id": [7, 8], "temperature": 0.6, "top_k": -1, "top_p": None, "max_new_tokens": 9}
    configs = {"config.json": {"text_config": {"eos_token_id": 6}}, "generation_config.json": generation}
    model = load(write_model(tmp_path, files=configs))
    assert model.eos_token_ids == {EOS, 6, 7, 8}
    assert model.sampling_defaults == {"temperature": 0.6, "top_k": 0, "max_tokens": 9}


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({}, None),
        ({"n_positions": 1024}, 1024),
        ({"text_config": {"max_position_embeddings": 100}}, 100),
        ({"max_position_embeddings": 100, "rope_scaling": {"rope_type": "llama3", "factor": 8}}, 100),
        ({"max_position_embeddings": 100, "rope_scaling": {"type": "linear", "factor": 2.0}}, 200),
        (
            {
                "max_position_embeddings": 100,
                "rope_parameters": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 80},
            },
            320,
        ),
    ],
)
def test_context_length(tmp_path, config, length):
    folder = write_model(tmp_path, files={"config.json": config}, model_max_length=10**30)
    assert load(folder).context_length == length


@pytest.mark.parametrize(
    ("extra", "plain", "with_tools"),
    [
        ({}, "listed", "listed for tools"),
        ({"chat_template.json": {"chat_template": "json"}}, "json", "json"),
        ({"chat_template.json": {"chat_template": "json"}, "chat_template.jinja": "file\n"}, "file", "file"),
        (
            {"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tools"},
            "file",
            "tools",
        ),
    ],
)
def test_which_template_is_used(tmp_path, extra, plain, with_tools):
    listed = [{"name": "default", "template": "listed"}, {"name": "tool_use", "template": "listed for tools"}]
    model = load(write_model(tmp_path, files=extra, chat_template=listed))
    unused = {"tools": TOOLS, "tool_choice": ToolChoice("none")}
    assert (prompt(model), prompt(model, **unused)) == (plain, with_tools)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_operators_template_wins_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "mine.jinja"
    path.write_bytes("{% if true %}\r\né\r\n{{ 'a\r\nb' }}{% endif %}\r\n".encode(encoding))
    assert (
        prompt(load(write_model(tmp_path, chat_template="{% broken"), chat_template=str(path))) == "é\na\nb"
    )


def refusal(call, *arguments, **settings):
    with pytest.raises(SetupError) as caught:
        call(*arguments, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"tokenizer.json": "version https://git-lfs"}, "tokenizer.json of"),
        ({"config.json": "{"}, "not valid JSON"),
        ({"generation_config.json": []}, "JSON object"),
        ({"tokenizer_config.json": {"added_tokens_decoder": 3}}, "is malformed"),
        ({"chat_template.jinja": "{% for %}"}, "not valid Jinja"),
    ],
)
def test_a_broken_file_is_named(tmp_path, broken, cause):
    assert cause in refusal(load, write_model(tmp_path, files=broken))


def test_a_missing_file_is_named(tmp_path):
    assert "no such file or folder" in refusal(load, tmp_path / "absent")
    assert "no tokenizer.json" in refusal(load, tmp_path)
    assert "absent.jinja" in refusal(
        load, write_model(tmp_path), chat_template=str(tmp_path / "absent.jinja")
    )


def test_a_bad_bundle_is_refused(monkeypatch):
    def cause(data):
        return refusal(load_bundle, data, ModelSettings())

    good = {"tokenizer.json": byte_level()}
    assert "not a readable ZIP" in cause(bundle(good)[:-30])
    assert "not a readable ZIP" in cause(bundle(good, zipfile.ZIP_STORED).replace(b"version", b"VERSION"))
    assert "neither stored nor deflated" in cause(bundle(good, zipfile.ZIP_BZIP2))
    assert "no tokenizer.json" in cause(bundle({"../tokenizer.json": byte_level()}))
    assert "more than 50 files" in cause(bundle(good | {str(number): "" for number in range(50)}))
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 2**20)
    assert "unpacks to more than 1 MiB" in cause(bundle(good | {"big.model": bytes(2**20)}))
    monkeypatch.setattr(files, "MAX_BUNDLE_BYTES", 2**20)
    assert "larger than 1 MiB" in cause(bytes(2**20 + 1))


def load_in_new_process(location, **variables):
    """The hub library reads its settings when it is imported."""
    script = (
        "import sys; from herder.formats.load import *\n"
        "try: print(load_format(sys.argv[1], ModelSettings()).eos_token_ids)\n"
        "except SetupError as error: print(error)\n"
        "assert not {'torch', 'transformers', 'tiktoken'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, location]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.slow
def test_a_hub_id_loads_and_then_loads_offline(smollm, tmp_path):
    model, cache = "HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path)
    assert "not cached" in load_in_new_process(model, HF_HUB_CACHE=cache, HF_HUB_OFFLINE="1")
    assert load_in_new_process(model, HF_HUB_CACHE=cache) == "frozenset({2})\n"
    assert load_in_new_process(model, HF_HUB_CACHE=cache, HF_HUB_OFFLINE="1") == "frozenset({2})\n"
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "cause"), [("GatedRepo", "it is gated"), ("RepoNotFound", "if it is private")]
)
def test_the_hub_is_sent_the_token_and_its_refusal_is_explained(tmp_path, code, cause):
    tokens = set()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.add(self.headers["Authorization"])
            self.send_response(403 if code == "GatedRepo" else 404)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        try:
            said = load_in_new_process("a/b", HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path), HF_TOKEN="hf_test")
        finally:
            hub.shutdown()
    assert cause in said
    assert "Bearer hf_test" in tokens
