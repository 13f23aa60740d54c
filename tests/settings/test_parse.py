import codecs
from dataclasses import dataclass
from itertools import count
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.core.errors import SetupError
from herder.settings.parse import parse_settings
from herder.settings.schema import setting
from herder.settings.smg import foreign_flags


@dataclass(frozen=True, kw_only=True)
class Net:
    """Network"""

    port: int = setting(80, "A port.", minimum=0, maximum=65535)
    api_key: str | None = setting(None, "A key.")
    urls: tuple[str, ...] = setting(("default",), "Some URLs, 100% optional.")


@dataclass(frozen=True, kw_only=True)
class Example(Net):
    """Tuning"""

    name: str = setting("anon", "A name.", "--title")
    ratio: float = setting(0.5, "A ratio.", minimum=-1)
    size: int | None = setting(7, "A size.")
    policy: Literal["round_robin", "random"] = setting("random", "A policy.")
    verbose: bool = setting(False, "Say more.")
    no_cache: bool = setting(False, "Cache nothing.")
    buckets: tuple[float, ...] = setting((), "Buckets.")


@dataclass(frozen=True, kw_only=True)
class Job:
    model_path: str = setting("", "A model.", "--model")
    files: tuple[str, ...] = setting(("none",), "Files.")
    port: int = setting(1, "A port.")


def parse(*argv, cls=Example, environ=None, **more):
    return parse_settings(cls, argv, prog="demo", description="A demo.", environ=environ or {}, **more)


def refusal(*argv, **more):
    with pytest.raises(SetupError) as caught:
        parse(*argv, **more)
    return str(caught.value)


@pytest.fixture
def config(tmp_path):
    def write(content, name="demo.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--config={tmp_path / name}"

    return write


@pytest.mark.parametrize(
    ("argv", "values"),
    [
        ("", {}),
        ("--port 1 --port=2", {"port": 2}),
        ("--ratio -0.5 --size -1", {"ratio": -0.5, "size": -1}),
        ("--size 1e6", {"size": 10**6}),
        ("--size 9007199254740993", {"size": 2**53 + 1}),
        ("--policy Round-Robin", {"policy": "round_robin"}),
        ("--API_KEY=a=b --title -x", {"api_key": "a=b", "name": "-x"}),
        ("--urls a b,c --verbose --urls=d --urls e", {"urls": ("a", "b,c", "d", "e"), "verbose": True}),
        ("--urls", {"urls": ()}),
        ("--buckets -1 2,3", {"buckets": (-1, 2, 3)}),
        ("--verbose --no-verbose --no-cache", {"no_cache": True}),
        ("--verbose=Yes --no-cache --cache", {"verbose": True}),
    ],
)
def test_flags(argv, values):
    assert parse(*argv.split()) == Example(**values)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--port x", "--port must be a whole number, not 'x'"),
        ("--port 1.5", "--port must be a whole number, not '1.5'"),
        ("--port 65536", "--port must be from 0 to 65535, not '65536'"),
        ("--ratio -2", "--ratio must be at least -1, not '-2'"),
        ("--ratio nan", "--ratio must be a number, not 'nan'"),
        ("--buckets 1 inf", "--buckets must be a number, not 'inf'"),
        ("--policy rando", "--policy must be one of round_robin, random, not 'rando'; did you mean random?"),
        ("--verbose=maybe", "--verbose must be true or false, not 'maybe'"),
        ("--port", "--port needs a value"),
        ("--name --verbose", "--name needs a value"),
        ("--api-key=", "--api-key is empty"),
        ("--prot 1", "unknown flag --prot; did you mean --port?"),
        ("--verb", "unknown flag --verb; did you mean --verbose?"),
        ("--no-port", "unknown flag --no-port; did you mean --port?"),
        ("--port 1 2", "unexpected argument '2' after --port"),
    ],
)
def test_a_bad_flag_is_named(argv, message):
    assert refusal(*argv.split()) == message


def test_a_flag_beats_a_variable_and_a_variable_the_file(config):
    path = config("port: 1\nname: file\nratio: 0.1\nurls: [f]\nverbose: true").removeprefix("--config=")
    environ = {"HERDER_CONFIG": path, "HERDER_PORT": "2", "HERDER_TITLE": "variable", "HERDER_URLS": "v"}
    assert parse("--port", "3", "--urls", "g", "--no-verbose", environ=environ) == Example(
        port=3, name="variable", ratio=0.1, urls=("g",)
    )


@pytest.mark.parametrize(
    ("text", "urls"),
    [("a,b", ("a", "b")), (" a, b\nc ", ("a", "b", "c")), ('["a b"]', ("a b",)), ("[::1]:80", ("[::1]:80",))],
)
def test_a_variable_holds_a_list(text, urls):
    assert parse(environ={"HERDER_URLS": text}).urls == urls


def test_a_bad_variable_is_named():
    assert refusal(environ={"HERDER_PORT": "http"}) == "HERDER_PORT must be a whole number, not 'http'"


def test_what_kubernetes_injects_for_a_service_named_herder_is_passed_over():
    warnings = []
    environ = {
        "HERDER_PORT": "tcp://10.0.0.1:80",
        "HERDER_PORT_80_TCP": "tcp://10.0.0.1:80",
        "HERDER_PORT_80_TCP_PORT": "80",
        "HERDER_SERVICE_HOST": "10.0.0.1",
        "HERDER_SERVICE_PORT": "80",
        "HERDER_NAME": "",
    }
    assert (parse(environ=environ, warn=warnings.append), warnings) == (Example(), [])


def test_a_key_that_did_not_arrive_is_warned_of(config):
    warnings = []
    parse(environ={"HERDER_API_KEYS": "hunter2", "HERDER_API_KEY": ""}, warn=warnings.append)
    assert warnings == [
        "HERDER_API_KEY is empty, so it counts as not set",
        "HERDER_API_KEYS is not a setting; did you mean HERDER_API_KEY?",
    ]
    parse(config("api_key: #hunter2"), warn=warnings.append)
    assert warnings[2].endswith("demo.yaml: api_key is empty, so it counts as not set")


FILES = {
    "demo.yml": "# é\n---\nPort: 8\napi-key: 0123\nname: no\n\nurls:\n- a\n- b\nsize: ~\nverbose: Yes\n",
    "demo.JSON": '{"port": 8,\n"api_key": "0123", "name": "no", "urls": ["a", "b"],\n'
    '"size": null, "verbose": true}',
    "demo.toml": '# é\nport = 8\n"--api-key" = "0123"\nname = "no"\nurls = "a, b"\nverbose = true\n',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(config, name, encoding, newline):
    flag = config(FILES[name].replace("\n", newline).encode(encoding), name)
    size = 7 if name.endswith("toml") else None
    assert parse(flag) == Example(port=8, api_key="0123", name="no", urls=("a", "b"), size=size, verbose=True)


@pytest.mark.parametrize(
    "content", [b"", codecs.BOM_UTF8 + b"\r\n", b"# nothing yet\n", b"---\n", b"port:\n"]
)
def test_an_empty_file_sets_nothing(config, content):
    assert parse(config(content)) == Example()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "prot: 1", "a.yaml: unknown key 'prot'; did you mean port?"),
        ("a.yaml", "config: b.yaml", "a.yaml: unknown key 'config'"),
        ("a.yaml", "port: 1\nport: 2", "a.yaml: port sets --port a second time"),
        ("a.json", '{"name": "a", "title": "b"}', "a.json: title sets --name a second time"),
        ("a.yaml", "port: [1, 2]", "a.yaml: port takes one value, not a list"),
        ("a.yaml", "port: true", "a.yaml: port must be a whole number, not 'true'"),
        ("a.yaml", "urls: &a [*a]", "settings are not nested"),
        ("a.toml", "[network]\nport = 1", "a.toml: network must be a value or a list of values"),
        ("a.json", '{"ratio": NaN}', "a.json: ratio must be a number, not 'NaN'"),
        ("a.toml", "ratio = nan", "a.toml: ratio must be a number, not 'nan'"),
        ("a.json", '{"port": 1,}', "line 1 column"),
        ("a.json", "[" * 100_000, "a.json is nested too deeply"),
        ("a.json", "[]", "expected an object"),
        ("a.yaml", "port: 1\n\tname: x", "a.yaml is not valid YAML: line 2: indent with spaces, not tabs"),
        ("a.yaml", "port:\xa01\nname: x", "it holds a no-break space"),
        ("a.yaml", "name: !env NAME", "line 1: put a value that starts with ! in quotes"),
        ("a.conf", "port = 1", "name a TOML file *.toml"),
        ("a.yaml", "port: 1\nname: é".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.yaml", b"#" * (4 * 2**20 + 1), "larger than 4 MiB"),
    ],
    ids=count(),
)
def test_a_bad_file_is_named(config, name, content, message):
    assert message in refusal(config(content, name))


def test_a_missing_file_is_named(tmp_path):
    assert "no.yaml: No such file" in refusal("--config", str(tmp_path / "no.yaml"))


def test_no_error_holds_a_secret(config):
    messages = [
        refusal("--api-kye=hunter2"),
        refusal("--api-key hunter2"),
        refusal("--api-key", "my", "hunter2"),
        refusal(config('api_key: "hunter2\nport: 1')),
        refusal(config("api_key: *hunter2")),
        refusal(config("api_key: [hunter2]")),
        refusal(config("api_key:hunter2: 1")),
        refusal(config("api_key: hunter2\napi-key: hunter22")),
        refusal(config("api_key = hunter2", "a.toml")),
        refusal(config('{"api_key": hunter2}', "a.json")),
    ]
    assert not [message for message in messages if "hunter2" in message]


def test_bare_arguments_fill_the_positional_settings():
    job = {"cls": Job, "positional": ("model", "files")}
    assert parse("--port", "2", "m", "a", "b", **job) == Job(model_path="m", files=("a", "b"), port=2)
    assert parse("--model", "m", **job) == parse(environ={"HERDER_MODEL": "m"}, **job) == Job(model_path="m")
    assert parse("--", "--help", **job) == Job(model_path="--help")
    assert refusal(**job) == "MODEL is missing; see `demo --help`"


def test_a_setting_wins_over_a_foreign_flag_of_its_name():
    foreign = foreign_flags("refused", ("no such thing", "--port= --title= --other=a"))
    assert parse("--port", "2", "--title", "t", "--other", "A", foreign=foreign) == Example(port=2, name="t")
    assert refusal("--other", "b", foreign=foreign) == "--other 'b' is not supported: no such thing"


def test_help_shows_sections_choices_and_defaults_whatever_else_is_wrong(capsys):
    with pytest.raises(SystemExit) as stop:
        parse("--nonsense", "-h", environ={"HERDER_API_KEY": "hunter2"})
    text = " ".join(capsys.readouterr().out.split())
    assert stop.value.code == 0
    assert "Network: --port N A port. [80] --api-key TEXT A key. --urls TEXT... Some URLs, 100%" in text
    assert "--policy NAME A policy. One of: round_robin, random. [random]" in text
    assert "hunter2" not in text


WORDS = st.sampled_from(["--port", "--urls", "--buckets", "--verbose", "--no-", "--", "-", "=", "1"])


@given(st.lists(WORDS | st.tuples(WORDS, st.text()).map("".join), max_size=6))
def test_any_command_line_parses_or_is_refused(argv):
    try:
        assert 0 <= parse(*argv).port <= 65535
    except SetupError:
        return
