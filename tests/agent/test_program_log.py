"""What becomes of a stdio server's standard error."""

import logging
import sys

import pytest

from herder.core.errors import SetupError
from tests.agent.rig import items, open_scene, write_config
from tests.server.rig import eventually
from tests.server.tool_model import call_text
from tests.store.servers import PATIENCE

pytestmark = pytest.mark.slow

CHATTY = """
import sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("notes")

@server.tool()
def note(text: str) -> str:
    print(text, file=sys.stderr)
    return "noted"

sys.stderr.buffer.write(b"x" * 2**20 + b"\\ncaf\\xe9\\r\\n")
sys.stderr.flush()
server.run()
"""


def settings(folder, source):
    program = {"name": "notes", "protocol": "stdio", "command": sys.executable, "args": ["-c", source]}
    path = write_config(folder, program | {"required": True})
    return {"mcp_config_path": path, "mcp_connect_timeout_secs": PATIENCE}


def said(caplog):
    prefix = "the MCP server 'notes' says: "
    lines = ((level, text) for _, level, text in caplog.record_tuples if text.startswith(prefix))
    return [(level, text.removeprefix(prefix)) for level, text in lines]


async def test_lines_are_logged_cut_and_after_a_call_only_for_debugging(rig, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG, "herder.agent")
    scene = await open_scene(rig, **settings(tmp_path, CHATTY))
    await eventually(lambda: len(said(caplog)) >= 2)
    scene.say(call_text("note", text="private"), "Done.")

    tools = [{"type": "mcp", "server_label": "notes", "require_approval": "never"}]
    assert items(await scene.create(tools=tools))[0]["output"] == "noted"

    await eventually(lambda: (logging.DEBUG, "private") in said(caplog))
    assert said(caplog)[:2] == [(logging.INFO, "x" * 2000), (logging.INFO, "caf\ufffd")]
    assert "private" not in capfd.readouterr().err


async def test_the_log_shows_why_a_program_does_not_start(rig, tmp_path, caplog):
    caplog.set_level(logging.INFO, "herder.agent")
    with pytest.raises(SetupError, match="cannot be used"):
        await rig.gateway(**settings(tmp_path, "import os; os.write(2, b'no NOTES_KEY'); os._exit(1)"))
    assert (logging.INFO, "no NOTES_KEY") in said(caplog)
