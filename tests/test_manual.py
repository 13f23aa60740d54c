"""The links, commands and files in the docs."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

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
        block for page in pages for block in re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())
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
