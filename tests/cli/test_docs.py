import re
import tomllib
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import typer

from oddhost.cli.commands import app

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def read_prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def get_anchors(page):
    """Return the anchors that GitHub generates from the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    for link in map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", read_prose(page)))):
        target = page.parent / unquote(link.path) if link.path else page
        if not link.scheme and (not target.exists() or (link.fragment and link.fragment not in get_anchors(target))):
            yield link.geturl()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_docs_links_resolve_to_files_and_headings(page):
    assert list(find_broken_links(page)) == []


def test_find_broken_links_reports_missing_file_and_heading(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `a` b\n[1](#a-b) [2](page.md#c) [3](gone.md) [4](https://example.org)\n```\n# c\n```\n")
    assert list(find_broken_links(page)) == ["page.md#c", "gone.md"]


def test_architecture_page_matches_import_layers():
    section = read_prose(ROOT / "docs/architecture.md").split("\n##")[1]
    rows = [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"(?m)^\| (`[^|]*)", section)]
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (layers,) = (contract["layers"] for contract in contracts if contract.get("containers") == ["oddhost"])
    assert rows == [layer.split(" | ") for layer in layers]
    package = ROOT / "src/oddhost"
    parts = {file.relative_to(package).parts[0].removesuffix(".py") for file in package.rglob("*.py")}
    assert {name for row in rows for name in row} == parts - {"__init__"}


@pytest.mark.parametrize("package", ["server", "engine"])
def test_architecture_page_lists_each_part_of_package(package):
    section = read_prose(ROOT / "docs/architecture.md").partition(f"### Inside `{package}`")[2].split("\n##")[0]
    listed = set(re.findall(r"`(\w+)/?`", " ".join(re.findall(r"(?m)^\| (`[^|]*)", section))))
    directory = ROOT / "src/oddhost" / package
    parts = {file.relative_to(directory).parts[0].removesuffix(".py") for file in directory.rglob("*.py")}
    assert listed == parts - {"__init__"}


def test_cli_page_lists_exactly_the_options_of_each_command():
    manual = (ROOT / "docs/cli.md").read_text(encoding="utf-8")
    sections = dict(re.findall(r"^## `oddhost (\w+)`\n(.*?)(?=^## |\Z)", manual, re.MULTILINE | re.DOTALL))
    commands = typer.main.get_command(app).commands
    assert sections.keys() == commands.keys()
    for name, command in commands.items():
        first_cells = " ".join(re.findall(r"^\|([^|]*)", sections[name], re.MULTILINE))
        options = {option for parameter in command.params for option in parameter.opts if option.startswith("--")}
        assert set(re.findall(r"`(--[\w-]+)", first_cells)) == options, name
        assert all(parameter.help for parameter in command.params), name


def test_version_matches_package_and_changelog(oddhost):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert oddhost("--version").out == f"oddhost {version}\n"
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version
