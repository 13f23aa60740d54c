"""The links, commands, files and examples in the docs."""

import asyncio
import contextlib
import importlib
import re
import shlex
import textwrap
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT
from pathlib import Path

import anthropic
import openai
import pytest
from PIL import Image

from herder.agent.config_file import read_mcp_config
from herder.core.media import MediaSupport
from herder.formats.parsing import catalog
from herder.media.families.checkpoint import Checkpoint
from herder.smoke.suite import read_suite
from tests.agent.rig import FIND, open_scene
from tests.conftest import download
from tests.formats.parsing.examples import arguments, grammar
from tests.media.origin import open_origin
from tests.media.samples import png
from tests.server.rig import eventually

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub("`[^`\n]*`", "", prose(page))):
            path, _, anchor = target.partition("#")
            found = page.parent / path if path else page
            if not found.exists() or (anchor and anchor not in anchors(found)):
                broken.append(f"{page.name}: {target}")
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def blocks(language, pages=PAGES):
    return [
        textwrap.dedent(block)
        for page in pages
        for block in re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())
    ]


def commands():
    lines = [line for block in blocks("sh") for line in block.replace("\\\n", " ").splitlines()]
    found = (re.search(r"(?:^|\| |=\S+ )herder (\w+ ?[^>&]*)", line) for line in lines if "$(" not in line)
    return sorted({match[1] for match in found if match})


@pytest.mark.parametrize("command", commands())
def test_each_command_s_flags_are_taken(command, monkeypatch, tmp_path):
    class Parsed(Exception):
        pass

    name, *argv = shlex.split(command, comments=True)
    module = importlib.import_module(f"herder.cli.{name}")
    reader = "read_serve_settings" if name == "serve" else "parse_settings"
    read = getattr(module, reader)

    def read_and_stop(*arguments, **options):
        read(*arguments, **options)
        raise Parsed

    monkeypatch.setattr(module, reader, read_and_stop)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "herder.yaml").write_text(blocks("yaml", [ROOT / "docs/settings.md"])[0])
    with pytest.raises(Parsed):
        module.main(argv)


async def test_the_files_of_limits_and_classes_are_taken(rig, tmp_path):
    paths = {
        "tenant_rate_limit_config": tmp_path / "limits",
        "priority_scheduler_config": tmp_path / "classes",
    }
    for path, text in zip(paths.values(), blocks("yaml", [ROOT / "docs/tenants.md"]), strict=True):
        path.write_text(text)
    files = {name: str(path) for name, path in paths.items()}

    client = await rig.gateway(
        await rig.worker(), tenant_rate_limit_enabled=True, priority_scheduler_enabled=True, **files
    )

    assert (await client.chat()).status == 200


def test_the_mcp_file_and_the_smoke_suite_are_taken(tmp_path):
    for name in ("mcp", "smoke"):
        (tmp_path / name).write_text(blocks("yaml", [ROOT / f"docs/{name}.md"])[0])

    assert list(read_mcp_config(str(tmp_path / "mcp")).servers) == ["tides", "notes"]
    assert [len(case.checks) for case in read_suite(str(tmp_path / "smoke")).cases] == [2]


def example(page, index=0, replacing=()):
    source = blocks("python", [ROOT / page])[index]
    for old, new in dict(replacing).items():
        assert old in source
        source = source.replace(old, new)
    return compile(source, page, "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)


async def run(code, **names):
    """In a thread, since the SDKs block and the gateway is on this loop. Gives the example's variables."""
    await asyncio.to_thread(exec, code, names)
    return names


@pytest.fixture
def sdk_of():
    with contextlib.ExitStack() as stack:
        yield lambda client: stack.enter_context(openai.OpenAI(base_url=f"{client.url}/v1", api_key="key"))


@pytest.mark.parametrize(
    ("page", "model", "calls", "printed"),
    [
        ("README.md", "HuggingFaceTB/SmolLM2-135M-Instruct", 1, "Paris.\n"),
        ("docs/agents.md", "my-model", 3, "Paris.\n"),
        ("docs/messages.md", "my-model", 1, ""),
        ("docs/responses.md", "sim", 2, "Paris.\n"),
    ],
)
async def test_a_client_s_example_runs(rig, capsys, page, model, calls, printed):
    worker = await rig.worker(model=model)
    worker.say("Paris.", times=None)
    client = await rig.gateway(worker)

    await run(example(page, replacing={"http://127.0.0.1:30000": client.url}))

    assert [call.outcome for call in worker.calls] == ["ended"] * calls
    assert capsys.readouterr().out == printed


async def test_the_gateway_runs_inside_a_program(rig, capsys):
    worker = await rig.worker("http")
    here = {
        '"http://gpu1:8000",)': f'"{worker.url}",), port=0, prometheus_port=0',
        "asyncio.run(main())": "",
    }
    program = asyncio.create_task((await run(example("README.md", 1, here)))["main"]())
    try:
        client = await rig.client(await eventually(lambda: capsys.readouterr().out.strip()))
        assert (await client.chat()).status == 200
    finally:
        program.cancel()
        await asyncio.wait([program])


async def test_the_socket_s_example_runs(rig, sdk_of):
    client = await rig.gateway(await rig.worker())

    names = await run(example("docs/response-sockets.md"), client=sdk_of(client), model="sim")

    assert names["event"].type == "response.completed"


async def test_the_transcription_s_example_runs(rig, sdk_of, tmp_path, capsys):
    client = await rig.gateway(await rig.worker("http", model="whisper", tasks=["transcribe"]))
    (tmp_path / "speech.wav").write_bytes(b"one two")

    here = {"speech.wav": str(tmp_path / "speech.wav")}
    await run(example("docs/audio.md", replacing=here), client=sdk_of(client))

    assert capsys.readouterr().out == "one two\n"


async def test_the_mcp_example_runs(rig, sdk_of):
    scene = await open_scene(rig, model_alias=("qwen=sim",))
    scene.say(FIND, "Shipped.", FIND, "Shipped.")
    code = example("docs/mcp.md", replacing={"https://shop.example.org/mcp": scene.shop.url})

    with anthropic.Anthropic(base_url=scene.client.url, api_key="key") as other:
        names = await run(code, openai=sdk_of(scene.client), anthropic=other, token="t")

    assert [item.type for item in names["response"].output] == ["mcp_list_tools", "mcp_call", "message"]
    assert [block.type for block in names["message"].content] == ["mcp_tool_use", "mcp_tool_result", "text"]


@pytest.mark.slow
async def test_the_image_s_example_runs(rig, sdk_of):
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    vision = MediaSupport(modalities=frozenset({"image"}))
    worker = await rig.worker(model=model, tokenizer=download(model), vision=vision)
    client = await rig.gateway(worker, mm_allow_private_media_hosts=True)

    async with open_origin() as origin:
        here = {"https://example.com/photo.jpg": origin.url("/photo", png())}
        await run(example("docs/media.md", replacing=here), client=sdk_of(client))

    assert worker.calls[0].prompt.count("<image>") == 64


async def test_the_simulator_s_example_runs(rig):
    async def ask(worker):
        reply = await (await rig.gateway(worker, retry_initial_backoff_ms=1)).chat(model="m")
        assert reply.data["choices"][0]["message"]["content"] == "Hello!"

    await eval(example("docs/simulator.md", replacing={"...  #": "await ask(worker)  #"}), {"ask": ask})


async def test_the_example_of_a_family_works():
    family = (await run(example("docs/extending.md", 1)))["Square"](Checkpoint.of({}))

    features = family.image(Image.new("RGB", (30, 20)), family.options("image"))

    assert features.encoder_input.tensor("float32").shape[-3:] == (3, 224, 224)
    assert features.expansion.token_ids(lambda text: [7]) == [7] * 256


def test_the_example_of_a_parser_works(monkeypatch):
    entry = blocks("python", [ROOT / "docs/extending.md"])[0]
    monkeypatch.setitem(catalog.TOOL_FORMATS, *eval(f"{{{entry}}}", vars(catalog)).popitem())

    assert arguments(grammar("harbour"), '<call name="tide">{"port":"Brest"}</call>') == {"port": "Brest"}


def test_the_table_of_smg_s_metrics_lists_those_in_the_source():
    text = (ROOT / "docs/moving-from-smg.md").read_text()
    rows = re.findall(r"(?m)^\| `(\w+_)` \|(.*?)\|", text)
    listed = {family + name for family, names in rows for name in re.findall(r"`(\w+)`", names)}
    source = "".join(path.read_text() for path in ROOT.glob("src/herder/**/*.py"))

    built = set(re.findall(r'"smg_(\w+)"', source)) - {"grpc_servicer"}
    assert {name for name in listed if not name.startswith("engine_")} == built
