"""The README and the tutorial work as they are written: the one from a wheel, and the other from a git URL."""

import json
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from deploy.cli.main import main
from tests.consumers.trainer.training import write_model
from tests.deploy.launching import EXAMPLES, read_metrics
from tests.docs.following import Reader, commands_of, file_name, lines_not_printed
from tests.docs.installing import install_git_url, install_wheel
from tests.docs.markdown import README, ROOT, TUTORIAL, code_blocks, inline_code
from tests.hub import put_in_cache

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
END_OF_TURN = 11
"""In the demo's tokenizer, which the stand-in for Granite has."""

NOT_RUN = {
    "make test": "it cannot run itself",
    "make setup": "it has made the environment that runs this test",
    ". .venv/bin/activate": "`Reader` has its own environment activated",
    "pip install .": "`install_wheel` does the same without the network",
    "pip install --constraint constraints-gpu.txt '.[vllm]'": "it downloads gigabytes; `make check-gpu-set` resolves it",
}
"""The README's commands that no test runs, and why. Every other command of both pages is run."""

SHORTER_TUTORIAL = {
    "rollbus demo --out runs/demo": "rollbus demo --out runs/demo --set max_steps=2",
    "rollbus run largest.toml --out runs/largest": "rollbus run largest.toml --out runs/largest --set max_steps=10",
    "rollbus run largest.toml --out runs/largest --set max_steps=40": (
        "rollbus run largest.toml --out runs/largest --set max_steps=12"
    ),
    "rollbus fork runs/largest --step 20 --out runs/gentler --set trainer.lr=5e-4": (
        "rollbus fork runs/largest --step 10 --out runs/gentler --set trainer.lr=5e-4 --no-run"
    ),
    "rollbus run second_try.toml --out runs/second_try": (
        "rollbus run second_try.toml --out runs/second_try --set max_steps=2"
    ),
    "rollbus inspect runs/second_try --step 20": "rollbus inspect runs/second_try --step 2",
}
"""The tutorial's commands with fewer steps. The fork is only prepared, since tests/deploy/forking trains forks."""


def recipe_of(target, venv):
    """The last command that `make` would run for `target`."""
    make = ["make", "--dry-run", "--no-print-directory", target, f"VENV={venv}"]
    return subprocess.run(make, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()[-1]


def steps(run):
    return [line["step"] for line in read_metrics(run)]


def held_out_rewards(run):
    lines = map(json.loads, (run / "eval.jsonl").read_text().splitlines())
    return {line["step"]: line["eval/largest/reward_mean"] for line in lines}


def assert_uses_its_own_install(reader, venv):
    assert reader.run("sh -c 'command -v rollbus'").strip() == str(venv / "bin" / "rollbus")
    assert Path(reader.run("python -c 'import deploy; print(deploy.__file__)'").strip()).is_relative_to(venv)


@pytest.mark.runs
def test_the_readme_works_from_a_wheel(tmp_path):
    """A tiny random model of Granite's family stands in for Granite, under its name in the hub's cache."""
    venv = install_wheel(tmp_path)
    reader = Reader(venv, tmp_path / "clone")
    shutil.copytree(EXAMPLES, reader.directory / "examples")
    stand_in = write_model(tmp_path / "granite", "granitemoe", eos_token_id=END_OF_TURN)
    put_in_cache(Path(reader.env["HF_HUB_CACHE"]), GRANITE, stand_in)
    short_demo = f"{recipe_of('demo', venv)} --set max_steps=2"
    assert_uses_its_own_install(reader, venv)

    reader.follow(README, instead=dict.fromkeys(NOT_RUN) | {"make demo": short_demo})

    runs = reader.directory / "runs"
    (demo,) = runs.glob("demo-*")
    assert reader.viewed == [[demo.name]]
    assert [steps(demo), steps(runs / "granite"), steps(runs / "mine")] == [[1, 2], [1, 2, 3], [1, 2, 3, 4, 5]]
    assert len(list(runs.glob("multi_node-*/job.sbatch"))) == 1
    assert len(list(runs.glob("mine/weights/5-*/config.json"))) == 1
    assert "<svg" in (runs / "mine" / "report.html").read_text()


@pytest.mark.runs
def test_the_tutorial_works_from_a_git_url(tmp_path):
    venv = install_git_url(tmp_path)
    reader = Reader(venv, tmp_path / "empty")
    assert_uses_its_own_install(reader, venv)

    reader.follow(TUTORIAL, instead=SHORTER_TUTORIAL)

    runs = reader.directory / "runs"
    assert reader.viewed == [["demo"], ["largest", "gentler"]]
    assert steps(runs / "demo") == steps(runs / "second_try") == [1, 2]
    assert steps(runs / "largest") == list(range(1, 13))
    rewards = held_out_rewards(runs / "largest")
    assert list(rewards) == [0, 10, 12]
    assert rewards[0] < 0.3 < 0.5 < rewards[10]
    assert tomllib.loads((runs / "gentler" / "config.toml").read_text())["trainer"]["lr"] == 5e-4
    first_step = read_metrics(runs / "second_try")[0]
    assert 0 < first_step["env/second_try/first_try"] < first_step["reward_mean"]
    assert first_step["env/second_try/turns"] == pytest.approx(2 - first_step["env/second_try/first_try"])


@pytest.mark.parametrize("page", [README, TUTORIAL], ids=lambda page: page.name)
def test_each_code_block_is_one_that_the_reader_runs_saves_or_compares(page):
    unknown = [block for block in code_blocks(page) if block.language not in ("sh", "text") and not file_name(block)]

    assert unknown == []


def test_each_command_that_is_left_out_or_shortened_is_still_on_its_page_and_each_make_target_exists():
    assert set(NOT_RUN) <= set(commands_of(README))
    assert set(SHORTER_TUTORIAL) <= set(commands_of(TUTORIAL))
    assert "pytest" in recipe_of("test", ".venv")
    assert "install-nats-server" in recipe_of("setup", ".venv")


@pytest.mark.parametrize("page", [README, TUTORIAL], ids=lambda page: page.name)
def test_a_command_in_a_sentence_is_only_a_commands_name_or_also_stands_in_a_block(page):
    """So no command can escape the tests above by standing outside a code block."""
    known = {*commands_of(page), *NOT_RUN, *(f"rollbus {name}" for name in main.commands)}
    in_sentences = [code for code in inline_code(page) if code.startswith(("rollbus ", "make ", "pip ", "python "))]

    assert in_sentences
    assert [code for code in in_sentences if code not in known] == []


def test_shown_output_may_differ_in_its_numbers_but_not_in_its_words():
    printed = "step 3/3  reward 0.125  KL 2.4e-14\nfinal weights: /tmp/runs/demo/weights/3-00c0ffee\n"
    same = "step 90/180  reward -0.5  KL 0.003\nfinal weights: .../runs/demo/weights/180-9f3a01bc\n"

    assert lines_not_printed(same, printed) == []
    assert lines_not_printed("step 3/3  score 0.125 ...\nstep 3/3\n", printed) == [
        "step 3/3  score 0.125 ...",
        "step 3/3",
    ]
