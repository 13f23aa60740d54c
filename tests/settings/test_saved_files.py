"""Files as people save them. All of the operator's files are read by `read_text`, and most by `read_yaml`."""

import json

import pytest

from herder.core.errors import SetupError
from herder.settings.config_file import read_config, read_text
from herder.settings.yaml_nodes import read_yaml
from herder.sim.load.traces import read_trace
from tests.sim.load.samples import LOG

YAML = 'name: café\nlimits:\n  rate: 5\n  models: [a, "b\tc"]\n'
SAVED = {
    **{name: YAML.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")},
    "crlf": YAML.replace("\n", "\r\n").encode(),
    "trailing white space": YAML.replace("\n", " \t\n").encode(),
    "lines of tabs": YAML.replace("\n", "\n\t\n\t# note\n").encode(),
    "tabs after colons": YAML.replace(": ", ":\t").encode(),
    "joined with cat": b"".join(line.encode("utf-8-sig") for line in YAML.splitlines(keepends=True)),
}


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (path := tmp_path / "file").write_bytes(data)
        return str(path)

    return save


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_yaml_reads_the_same_however_it_was_saved(saved, data):
    assert read_yaml(saved(data)).json() == {"name": "café", "limits": {"rate": 5, "models": ["a", "b\tc"]}}


def test_json_keeps_its_values_when_read_as_yaml(saved):
    value = {"small": 1e-05, "large": [-1e22], "text": ["🧪", "1e5"]}
    assert read_yaml(saved(json.dumps(value, indent="\t").encode())).json() == value


def test_a_setting_that_looks_like_a_number_keeps_its_spelling(saved):
    [(_, given)] = read_config(saved(b"api_key:\t12e34\t\n"))
    assert given.value == "12e34"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a:\n\tb: 1\n", "line 2: indent with spaces"),
        (b'a: 1\nb: "\\ud83e"\n', "line 2: a string holds half"),
    ],
)
def test_what_cannot_be_read_is_named(saved, data, cause):
    with pytest.raises(SetupError, match=cause):
        read_yaml(saved(data))


def test_joined_key_files_leave_no_mark_in_a_tenants_name(saved):
    assert read_text(saved("a:1\r\n".encode("utf-8-sig") + "b:2\r\n".encode("utf-8-sig"))) == "a:1\nb:2\n"


def test_a_trace_saved_as_one_array_is_told_what_to_do(tmp_path):
    (path := tmp_path / "trace.json").write_text(json.dumps(LOG, indent=1))
    with pytest.raises(SetupError, match="one object a line"):
        read_trace(path)
