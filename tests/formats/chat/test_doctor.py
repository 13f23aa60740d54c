import asyncio

import pytest

from herder.cli.main import main
from tests.formats.chat.rig import template, write_agent_model
from tests.formats.chat.test_history import SYSTEM_HABITS
from tests.server.rig import open_rig


def test_a_folder(tmp_path, capsys):
    write_agent_model(tmp_path, template(opening="<think>\n\x1b[2J"))
    assert main(["doctor", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert '<tool_call>{"name": "get_tide"' in out
    assert "\x1b" not in out
    assert [" ".join(line.split()) for line in out.splitlines()[-5:]] == [
        "Tool-call parser: qwen",
        "Reasoning parser: base",
        "Tool calls: a call round-trips",
        "Prompt caching: each turn's prompt extends the last",
        "Late system message: the template keeps one in place",
    ]


def test_a_template_file_and_a_flag(tmp_path, capsys):
    path = tmp_path / "chat.Jinja"
    path.write_text(SYSTEM_HABITS["hoists"], encoding="utf-8-sig")
    assert main(["doctor", str(path), "--tool-call-parser", "pythonic"]) == 1
    out = capsys.readouterr().out
    assert "PROBLEM: the template renders calls, but the parser pythonic does not read them back" in out
    assert "hoists one out of its place; Herder folds it" in out


@pytest.mark.parametrize("through", ["grpc", "http", "gateway"])
async def test_a_url(rig, tmp_path, capsys, through):
    folder = write_agent_model(tmp_path, template())
    server = await rig.worker("http" if through == "http" else "grpc", tokenizer=folder)
    if through == "gateway":
        server = await rig.gateway(server)
    assert await asyncio.to_thread(main, ["doctor", server.url]) == 0
    assert "a call round-trips" in capsys.readouterr().out


async def test_a_server_that_is_down_is_one_line(capsys):
    async with open_rig() as rig:
        url = (await rig.worker()).url
    assert await asyncio.to_thread(main, ["doctor", url]) == 1
    assert capsys.readouterr().err.startswith("herder: cannot ask that server for its model")


@pytest.mark.parametrize(("name", "cause"), [("", "has no chat template"), ("none.jinja", "cannot read")])
def test_a_place_without_a_template_is_one_line(tmp_path, capsys, name, cause):
    assert main(["doctor", str(tmp_path / name)]) == 1
    assert cause in capsys.readouterr().err
