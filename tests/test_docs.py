"""What the pages say against the code. tests/docs/ checks their links, and follows the README and the tutorial."""

import ast
import re
from pathlib import Path
from typing import get_args

import pytest

from deploy.cli.main import main
from schemas.events import Event
from scripts.config_reference import PAGE, reference

ROOT = Path(__file__).parents[1]


def test_the_config_reference_is_what_the_models_give():
    assert PAGE.read_text() == reference(), "run `python scripts/config_reference.py`"


@pytest.mark.parametrize("name", main.commands)
def test_each_command_and_each_of_its_options_is_explained(name):
    assert len(main.commands[name].get_short_help_str(200).split()) >= 3
    assert any(f"rollbus {name}" in page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    assert all(option.help for option in main.commands[name].params if option.param_type_name == "option")


def test_docs_and_examples_import_from_the_public_package_alone():
    files = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "examples").rglob("*.py")]
    private = re.compile(r"^\s*(?:from|import) (?:schemas|bus|router|producers|consumers|deploy)\b", re.MULTILINE)

    assert [file.name for file in files if private.search(file.read_text())] == []


def test_every_message_that_troubleshooting_quotes_is_in_the_source():
    packages = ("schemas", "bus", "router", "producers", "consumers", "deploy")
    nodes = (
        node
        for name in packages
        for file in (ROOT / name).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
    )
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    symptoms = re.findall(
        r"^\|([^|\n]*)\|[^|\n]*\|[^|\n]*\|$", (ROOT / "docs" / "troubleshooting.md").read_text(), re.M
    )
    quoted = [part.strip() for code in re.findall(r"`(.*?)`", "".join(symptoms)) for part in code.split("...")]
    phrases = [part for part in quoted if " " in part]

    assert len(phrases) > 20
    assert [phrase for phrase in phrases if phrase not in strings] == []


def test_the_architecture_lists_every_event_and_names_only_paths_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`((?:rollbus|schemas|bus|router|producers|consumers|deploy|tests)/[\w/.]*)`", text)

    assert [event.__name__ for event in get_args(Event) if f"`{event.__name__}`" not in text] == []
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
