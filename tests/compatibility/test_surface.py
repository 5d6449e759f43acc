"""What a release offered is still offered: a program written against it keeps working."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility import surface
from tests.deploy.launching import EXAMPLES, rollbus

DATA = Path(__file__).parents[1] / "data" / "surface"
RELEASES = {path.stem: json.loads(path.read_text()) for path in DATA.glob("*.json")}


def released(part):
    return [
        pytest.param(name, description, id=f"{release} {name}")
        for release, offered in RELEASES.items()
        for name, description in offered[part].items()
    ]


@pytest.fixture(scope="module")
def today():
    return json.loads(json.dumps(surface.describe()))


def assert_same_setting(now, then, name):
    """A flag or a key may take more words than it did. Nothing else about it may change."""
    assert set(now["choices"]) >= set(then["choices"]), name
    assert now | {"choices": []} == then | {"choices": []}, name


def assert_takes_the_same_command_lines(now, then):
    assert now["arguments"] == then["arguments"]
    for flag, description in then["flags"].items():
        assert flag in now["flags"]
        assert_same_setting(now["flags"][flag], description, flag)
    assert not any(now["flags"][flag]["required"] for flag in now["flags"].keys() - then["flags"].keys())


def assert_takes_the_same_calls(now, then):
    """Old parameters keep their names, places and defaults, and new ones are optional."""
    positional = [parameter for parameter in then if parameter["kind"] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in then if parameter not in now] == []
    added = [parameter for parameter in now if parameter not in then and parameter["name"] != "self"]
    assert [each for each in added if each["default"] is None and not each["kind"].startswith("VAR_")] == []


@pytest.mark.parametrize(("name", "then"), released("commands"))
def test_a_command_keeps_its_arguments_and_flags(today, name, then):
    assert_takes_the_same_command_lines(today["commands"][name], then)


@pytest.mark.parametrize(("name", "then"), released("entry_points"))
def test_a_service_keeps_its_module_and_its_flags(today, name, then):
    assert_takes_the_same_command_lines(today["entry_points"][name], then)


@pytest.mark.parametrize("module", [*surface.ENTRY_POINTS, "deploy"])
def test_python_dash_m_runs_it(module):
    done = subprocess.run([sys.executable, "-m", module, "--help"], capture_output=True, text=True, check=True)

    assert done.stdout.startswith("Usage: ")


@pytest.mark.parametrize("release", RELEASES)
def test_every_config_key_keeps_its_default_and_its_words(today, release):
    then = RELEASES[release]["config"]

    assert then.keys() - today["config"].keys() == set()
    for key, description in then.items():
        assert_same_setting(today["config"][key], description, key)
    assert [key for key in today["config"].keys() - then.keys() if _is_always_required(today["config"], key)] == []


def _is_always_required(config, key):
    section = config.get(key.rpartition(".")[0])
    return config[key]["default"] == "required" and not (section and section["default"] is None)


@pytest.mark.parametrize(("name", "then"), released("python"))
def test_a_documented_name_keeps_its_path_and_its_signature(name, then):
    now = surface.describe_name(name)

    assert set(now.get("bases", ())) >= set(then.get("bases", ()))
    assert_takes_the_same_calls(now.get("parameters", []), then.get("parameters", []))
    for member, parameters in then.get("members", {}).items():
        assert member in now["members"]
        assert_takes_the_same_calls(now["members"][member] or [], parameters or [])


@pytest.mark.parametrize("script", sorted(DATA.glob("*.sbatch")), ids=lambda path: path.stem)
def test_a_job_that_was_queued_before_an_upgrade_starts(script, tmp_path):
    """It gets as far as asking SLURM for its nodes, after reading its arguments and its config."""
    rollbus("submit", EXAMPLES / "slurm" / "tiny_single_node.toml", "--dry-run", "--out", tmp_path / "run")
    places = {"PYTHON": sys.executable, "RUN_DIRECTORY": str(tmp_path / "run")}
    _, *command = shlex.split(script.read_text().splitlines()[-1])

    done = subprocess.run(
        [places.get(word, word) for word in command],
        env=os.environ | {"PATH": str(tmp_path), "SLURM_JOB_NODELIST": "node0", "SLURM_JOB_ID": "1"},
        capture_output=True,
        text=True,
    )

    assert "error: scontrol is not on PATH" in done.stdout + done.stderr
