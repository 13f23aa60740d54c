import pytest

from herder.agent.config import DENIED, Program, Remote
from herder.agent.config_file import read_mcp_config
from herder.core.errors import SetupError

FILE = """\
servers:
  - &tides
    name: tides
    protocol: streamable
    url: https://mcp.example.org/mcp
    token: 0123
    headers: {X-Region: no}
    required: true
  - <<: *tides
    name: search
    protocol: sse
    proxy: null
    builtin_type: web_search_preview
    builtin_tool_name: lookup
    tools:
      lookup:
        alias: web_search
        response_format: web_search_call
        arg_mapping: {renames: {q: query}, defaults: {limit: 5, safe: true}, overrides: {region: eu}}
  - {name: notes, protocol: stdio, command: notes-mcp, args: [--port, 010], envs: {DEBUG: on}, internal: true}
warmup:
  - {label: local, url: "http://tools.internal/mcp"}
pool: {max_connections: 7, idle_timeout: 8}
inventory: {enable_refresh: false, tool_ttl: 9, refresh_interval: 10, refresh_on_error: false}
proxy: {http: "http://proxy:1", https: "http://proxy:2", no_proxy: "*.internal, 10.0.0.0/8", username: a@b}
policy:
  default: {deny_with_reason: ask first}
  servers: {notes: {trust_level: untrusted}}
  tools: {"notes:erase": deny}
"""
SERVER = "servers:\n- {name: a, protocol: sse, url: 'http://a/', token: secret%s}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "mcp.yaml").write_bytes(text.encode(encoding))
        return read_mcp_config(str(tmp_path / "mcp.yaml"))

    return read


def test_every_key_is_read(read):
    config = read(FILE)
    tides, search, notes, local = config.servers.values()
    headers = {"x-region": "no", "authorization": "Bearer 0123"}
    assert tides.address == Remote(
        "https://mcp.example.org/mcp", headers, "streamable", "http://a%40b:@proxy:2"
    )
    assert (search.address.proxy, local.address.proxy, search.required) == (None, None, True)
    assert notes.address == Program("notes", "notes-mcp", ["--port", "010"], {"DEBUG": "on"})
    assert notes.internal
    assert config.hosted == {"web_search": ("search", "lookup")}
    arguments = search.tools["lookup"].arguments({"q": "x", "limit": 1, "region": "us"})
    assert arguments == {"query": "x", "limit": 1, "safe": True, "region": "eu"}
    assert (tides.policy.default, notes.policy.trust, notes.policy.tools) == (
        "ask first",
        "untrusted",
        {"erase": DENIED},
    )
    assert (config.max_connections, config.idle_timeout, config.tool_ttl) == (7, 8, 9)
    assert (config.refresh_interval, config.refresh_on_error) == (None, False)


def test_a_file_as_people_save_it(read):
    typed = FILE.replace("protocol: sse", "Protocol: ' SSE '").replace("tool_ttl", "tool-ttl")
    typed = typed.replace("token: 0123", "token: Bearer 0123").replace("\n", "  \r\n\r\n")
    assert read(typed, "utf-8-sig") == read(typed, "utf-16") == read(FILE)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "servers is missing"),
        ("mcpServers: {}", "mcpServers is not a key"),
        ("servers: {a: b}", "must be a list"),
        ("servers: [{name: a, protocol: stdio}]", "command is missing"),
        ("servers: [{name: a, protocol: sse, url: secret}]", "url must be an http"),
        ("servers: [{name: a, protocol: steamable}]", "did you mean streamable"),
        ("servers: [{token: 'secret}]", "not valid YAML"),
        (
            SERVER % ", requird: true",
            "line 2: requird is not a key of an entry of servers; did you mean required",
        ),
        (SERVER % ", token: secret", "given twice"),
        (SERVER % ", command: x", "not a key of sse servers"),
        (SERVER % ", builtin_type: file_search", "builtin_tool_name is missing"),
        (SERVER % ", headers: {a b: secret}", "cannot be sent"),
        (SERVER % "" + "- {name: a, protocol: stdio, command: x}", "earlier server"),
        (SERVER % "" + "pool: {max_connections: 0}", "at least 1"),
        (SERVER % "" + "policy: {tools: {erase: deny}}", "SERVER:TOOL"),
        (SERVER % "" + "policy: {servers: {b: {default: deny}}}", "not the name of a server"),
    ],
)
def test_mistakes_are_named_and_no_secret_is(read, text, words):
    with pytest.raises(SetupError, match=words) as raised:
        read(text)
    assert "secret" not in str(raised.value).partition("mcp.yaml")[2]
