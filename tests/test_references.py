"""The reference pages against the code: config.md, api.md and migrating.md."""

import ast
import dataclasses
import importlib
import importlib.util
import re
from collections import Counter
from pathlib import Path

import pytest

from rollbus import Reply, Task
from schemas.config.loading import load_config
from schemas.config.unknown_keys import describe_unknown, known_keys
from scripts import api_reference, config_reference

DOCS = Path(__file__).parents[1] / "docs"
MIGRATING = (DOCS / "migrating.md").read_text()
KNOWN = set(known_keys({"env": {"NAME": {}}, "eval": {"env": {"NAME": {}}}}))
SECTIONS = {key.rpartition(".")[0] for key in KNOWN} - {""}
ENTRIES = {module: api_reference.public_entries(module) for module in api_reference.GUIDES}


def config_sections():
    """Each section of the config reference, with its text."""
    return re.findall(r"^## `\[(.*?)\]`\n(.*?)(?=^## )", config_reference.reference(), re.M | re.S)


def test_the_config_reference_has_each_section_once():
    # `env` and `eval.env` hold only named sections. A section with the keys of another does not repeat its subsections.
    expected = SECTIONS - {"env", "eval.env", "eval.env.NAME.difficulty"}

    assert Counter(name for name, _ in config_sections()) == Counter(expected)


def test_the_config_reference_describes_every_section_and_key():
    rows = re.findall(r"^\| `(\w+)` \| [^|]+ \|(.*)\|$", config_reference.reference(), re.M)

    assert len(rows) > 150
    assert [key for key, text in rows if not re.sub(r"(One of:|At least|At most|Above) .*", "", text).strip()] == []
    assert [name for name, text in config_sections() if not re.match(r"\n\w", text)] == []


def test_the_api_reference_is_what_the_code_gives():
    assert api_reference.PAGE.read_text() == api_reference.reference(), "run `python scripts/api_reference.py`"


def test_the_api_reference_has_every_public_module():
    files = Path(importlib.import_module("rollbus").__file__).parent.glob("[!_]*.py")

    assert set(ENTRIES) == {"rollbus", *(f"rollbus.{file.stem}" for file in files)}


@pytest.mark.parametrize("name", ENTRIES)
def test_the_api_reference_has_every_name_and_member_that_python_sees(name):
    module = importlib.import_module(name)

    assert sorted(entry.name for entry in ENTRIES[name]) == sorted(module.__all__)
    for entry in ENTRIES[name]:
        if isinstance(cls := getattr(module, entry.name), type):
            fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
            members = {each for each in [*vars(cls), *fields] if not each.startswith("_")} - {"model_config"}
            assert members <= {member.name for member in entry.attributes + entry.methods}, entry.name


def test_every_public_name_and_member_has_a_description():
    described = api_reference.other_types()
    for entry in (entry for entries in ENTRIES.values() for entry in entries):
        described[entry.name] = entry.description.partition("\n\n")[0]
        described |= {f"{entry.name}.{each.name}": each.description for each in entry.attributes + entry.methods}

    assert [name for name, text in described.items() if len(text.split()) < 3] == []
    assert api_reference.INTERNAL_TYPES.keys() <= described.keys()


def test_the_api_reference_names_no_private_module():
    private = re.compile(r"(?<![\w.])(?:schemas|bus|router|producers|consumers|deploy)\.\w+")

    assert private.findall(api_reference.PAGE.read_text()) == []


def rows_under(*header):
    """The cells of each row in migrating.md's tables whose header begins with these cells."""
    tables = re.findall(rf"^\| {re.escape(' | '.join(header))} \|.*\n\|[-|]+\n((?:\|.*\n)+)", MIGRATING, re.M)
    assert tables, header
    return [row.strip("|").split("|") for table in tables for row in table.splitlines()]


def names_in(cell):
    """The names in a cell, without the defaults that follow them in parentheses."""
    return re.findall(r"`(.*?)`", re.sub(r"\(.*?\)", "", cell))


def hint_for(framework, key):
    """What the error for an unknown key says of this one."""
    if framework == "verl" and key.startswith(("actor.", "rollout.", "model.")):
        key = f"actor_rollout_ref.{key}"
    (message,) = describe_unknown(key, 1, {})
    return message.partition(" (")[2]


FRAMEWORKS = ["verl", "prime-rl", "TRL"]


def test_every_rollbus_key_in_the_migration_guide_exists():
    """Other frameworks' keys stand only in a table's first column, and may begin as rollbus's keys do."""
    mapped = [
        key for name in FRAMEWORKS for row in rows_under(f"{name} key", "rollbus key") for key in names_in(row[1])
    ]
    text = re.sub(r"^\|[^|]*|```.*?```", "", MIGRATING, flags=re.M | re.S)
    mentioned = [key for key in re.findall(r"`(\w+\.[\w.]*\w)[ `]", text) if key.partition(".")[0] in SECTIONS]

    assert len(mapped) > 100
    assert {*mapped, *mentioned} - KNOWN == set()


def test_every_rollbus_metric_in_the_migration_guide_is_a_documented_one():
    documented = (DOCS / "monitoring.md").read_text() + (DOCS / "evaluation.md").read_text()
    metrics = {each for name in FRAMEWORKS for row in rows_under(f"{name} metric") for each in names_in(row[1])}
    general = {metric.removeprefix("eval/NAME/").replace("/stale", "/REASON") for metric in metrics}

    assert [metric for metric in general if f"`{metric}`" not in documented] == []


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_migration_guide_agrees_with_the_errors_for_unknown_keys(framework):
    for theirs, ours, _ in rows_under(f"{framework} key", "rollbus key"):
        for key in set(names_in(theirs)) - KNOWN:  # A key that rollbus has too gets no error.
            hint = hint_for(framework, key)
            assert not hint.startswith("not supported"), key
            assert any(name in hint for name in names_in(ours)), (key, hint)
    for theirs, _ in rows_under(f"{framework} key", "In rollbus"):
        for key in set(names_in(theirs)) - KNOWN:
            assert hint_for(framework, key).startswith("not supported"), key


def declared_fields(package, file, name):
    """The fields of a dataclass, from its source, since importing TRL takes many seconds."""
    source = (Path(importlib.util.find_spec(package).origin).parent / file).read_text()
    (cls,) = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == name]
    return {node.target.id for node in cls.body if isinstance(node, ast.AnnAssign)}


def test_every_trl_key_in_the_migration_guide_is_a_field_of_grpo_config():
    fields = declared_fields("trl", "trainer/grpo_config.py", "GRPOConfig")
    fields |= declared_fields("trl", "trainer/base_config.py", "_BaseConfig")
    fields |= declared_fields("transformers", "training_args.py", "TrainingArguments")
    keys = {key for row in rows_under("TRL key") for key in names_in(row[0])}

    assert len(keys) > 40
    assert keys - fields == set()


@pytest.mark.parametrize("index", range(len(FRAMEWORKS)), ids=FRAMEWORKS)
def test_the_migration_guides_configs_are_valid(tmp_path, index):
    (tmp_path / "config.toml").write_text(re.findall(r"```toml\n(.*?)```", MIGRATING, re.S)[index])

    assert load_config(tmp_path / "config.toml", []).env


@pytest.mark.parametrize("prompt", ["2 + 2?", [{"role": "user", "content": "2 + 2?"}]], ids=["text", "messages"])
def test_the_migration_guides_adapter_calls_rewards_as_trl_does(prompt):
    def correct(prompts, completions, completion_ids, solution):
        assert (prompts, completion_ids) == ([prompt], [[7, 8]])
        texts = completions if isinstance(prompt, str) else [messages[0]["content"] for messages in completions]
        return [float(text == right) for text, right in zip(texts, solution, strict=True)]

    def does_not_apply(**_):
        return [None]

    (code,) = re.findall(r"```python\n.*?(def reward.*?)```", MIGRATING, re.S)
    names = {"WEIGHTS": {correct: 0.5, does_not_apply: 2}}
    exec(code, names)
    task = Task(prompt, fields={"prompt": prompt, "solution": "4"})

    assert names["reward"]("4", task, Reply("4", "stop", token_ids=(7, 8))) == {"reward": 0.5, "correct": 1.0}
