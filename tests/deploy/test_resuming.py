import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from safetensors.numpy import save_file
from xxhash import xxh3_64_hexdigest

from bus.recording.reader import Recording
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from deploy.startup.identity import stored_settings
from deploy.startup.preflight import preflight
from deploy.startup.prepare import LauncherLock, prepare_run
from deploy.startup.resume import ResumeRefused, adopt
from deploy.startup.rollback import leave_for_job, read_settings_files, restoring_if_refused
from schemas.config.loading import load_config
from schemas.config.model import TINY_MODEL, ModelConfig
from schemas.config.run import demo_config_path
from schemas.errors import RunError
from schemas.events import CheckpointSaved
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import FREE_PORTS, files_under, rollbus

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def resume(tmp_path, run_dir):
    """Checks a config against a run that began on `tmp_path/inputs`."""
    model = shutil.copytree(ModelConfig(name=TINY_MODEL).source, tmp_path / "inputs")
    save_file({"a": np.zeros(100)}, model / "model.safetensors")
    (model / "tasks.jsonl").write_text('{"prompt": "1", "answer": "1"}\n{"prompt": "2", "answer": "2"}\n')

    def resume(*overrides, inputs=model):
        settings = [f"model.name={inputs}", f"env.file.tasks={inputs}/tasks.jsonl", *overrides]
        config = load_config(demo_config_path(), settings)
        return preflight(config, run_dir, RunMode("train", config.max_steps))[1]

    adopt(run_dir, load_config(demo_config_path()), resume())
    run_dir.recording.mkdir()
    return resume


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("seed=1", "seed"),
        ("sampling.temperature=0.5", "sampling.temperature"),
        ("sampling.top_p=0.9", "sampling.top_p"),
        ("sampling.top_k=5", "sampling.top_k"),
        ("env.reverse.args.digits=2", "env.reverse"),
        ("model.name=rollbus:tiny-moe", "model.name"),
    ],
)
def test_a_setting_that_gives_the_log_its_meaning_may_not_change(resume, override, key):
    with pytest.raises(RunError, match=f"with another {key}:"):
        resume(override)


def test_inputs_may_move_and_other_settings_may_change_but_the_inputs_contents_may_not(resume, tmp_path):
    moved = (tmp_path / "inputs").rename(tmp_path / "moved")
    resume("max_steps=1000", "trainer.lr=1e-4", "sampling.stop=x", "packer.groups_per_step=8", inputs=moved)

    (moved / "tasks.jsonl").write_text('{"prompt": "2", "answer": "2"}\n{"prompt": "1", "answer": "1"}\n')
    with pytest.raises(RunError, match=r"another env\.file"):
        resume(inputs=moved)
    save_file({"a": np.ones(100)}, moved / "model.safetensors")
    with pytest.raises(RunError, match=r"another model\.name"):
        resume(inputs=moved)


def test_a_run_of_format_1_on_prompts_that_parquet_padded_keeps_its_identity(resume, tmp_path, run_dir):
    prompt = [{"role": "system", "content": "1", "name": "rules"}, {"role": "user", "content": "2"}]
    path = tmp_path / "padded.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": prompt, "answer": "2"}]), path)
    run_dir.recording.rmdir()

    identity = resume(f"env.file.tasks={path}")

    padded = [[prompt[0], prompt[1] | {"name": None}]]
    assert xxh3_64_hexdigest(json.dumps(padded, sort_keys=True).encode()) in identity.settings["env.file"]


@pytest.fixture
def begin(run_dir):
    """Make `run_dir` that of a run with these settings, and return a function that checks a resume."""

    def begin(*settings, checkpointed=True):
        def check(*overrides):
            config = load_config(demo_config_path(), [*settings, *overrides])
            return preflight(config, run_dir, RunMode("train", config.max_steps))

        adopt(run_dir, *check())
        writer = RecordingWriter(Recording(run_dir)).begin_segment("", 0)
        if checkpointed:
            writer.append([Record(0, CheckpointSaved(step=1, path="checkpoints/step_000001"))])
        return check

    return begin


def refusal(check, *arguments):
    with pytest.raises(ResumeRefused) as refused:
        check(*arguments)
    return refused.value


def write_tasks(path, edits=None, count=3000):
    rows = [{"prompt": str(row), "answer": str(row), "meta": {"level": 1}} for row in range(count)]
    path.write_text("".join(json.dumps(row | (edits or {}).get(index, {})) + "\n" for index, row in enumerate(rows)))


def test_a_change_to_any_task_is_refused_and_named(begin, tmp_path, run_dir):
    write_tasks(path := tmp_path / "tasks.jsonl")
    check = begin(f"env.reverse={{tasks='{path}'}}")

    write_tasks(path, {1: {"prompt": "7"}, 2: {"answer": "0"}, 2998: {"answer": "0"}, 5: {"meta": {"level": 2}}})
    refused = refusal(check)
    assert [(change.key, change.tasks) for change in refused.changes] == [
        ("env.reverse.prompts", (1,)),
        ("env.reverse.answers", (2, 2998)),
        ("env.reverse.fields", (5,)),
    ]
    assert "env.reverse: the answers differ in 2 of 3000 tasks (counting from 0: 2, 2998)" in str(refused)

    write_tasks(path, count=3001)
    assert list(map(str, refusal(check).changes)) == ["env.reverse: the run has 3000 tasks, and this config 3001"]
    write_tasks(path, {0: {"prompt": "7"}}, count=3001)
    assert "and this config 3001; the first that differs is task 0" in str(refusal(check))

    write_tasks(path)
    assert [change.key for change in refusal(check, "env.reverse.holdout=5").changes] == ["env.reverse.holdout"]
    run_dir.task_digests.write_bytes(run_dir.task_digests.read_bytes()[:-9])
    check()
    write_tasks(path, {2: {"answer": "0"}})
    assert "env.reverse: the tasks' answers differ" in str(refusal(check))


def test_other_evaluation_tasks_get_a_warning(begin, tmp_path, capsys):
    write_tasks(path := tmp_path / "tasks.jsonl", count=2)
    check = begin(f"eval.env.held={{tasks='{path}'}}")
    check(f"eval.env.added={{tasks='{path}'}}")
    assert "cannot be compared" not in capsys.readouterr().out

    write_tasks(path, {0: {"answer": "9"}}, count=2)
    check()

    assert "eval.env.held: the answers differ in 1 of 2 tasks" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("began", "override", "message"),
    [
        ("seed=0", "trainer.lora.rank=4", "trainer.lora: the run has off, and this config on"),
        ("trainer.lora.rank=4", "trainer.lora.rank=8", "trainer.lora.rank: the run has 4, and this config 8"),
        ("trainer.lora.rank=4", "trainer.lora.alpha=256", "trainer.lora.alpha: the run has 32, and this config 256"),
        ("trainer.lora.rank=4", "trainer.lora.targets=['*.q_proj']", 'this config ["*.q_proj"]'),
        ("seed=0", "trainer.train_only=['*.mlp.*']", 'trainer.train_only: the run has [], and this config ["*.mlp.*"]'),
    ],
)
def test_what_trains_may_not_change(begin, began, override, message):
    (change,) = refusal(begin(began), override).changes

    assert message in str(change)


def test_a_run_that_has_trained_nothing_may_turn_to_lora(begin):
    _, identity = begin(checkpointed=False)("trainer.lora.rank=4")

    assert identity.settings["trainer.lora"] == "on"


def prepare(run_dir, *overrides):
    config = load_config(run_dir.config, overrides)
    with LauncherLock(run_dir) as lock:
        return prepare_run(config, run_dir, RunMode("train", config.max_steps), lock)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_run_with_an_earlier_identity_is_checked_and_then_gets_the_full_one(tmp_path, name):
    run_dir = RunDir(shutil.copytree(DATA / name, tmp_path / name))
    earlier = stored_settings(run_dir)

    for override, key in ("seed=1", "seed"), ("trainer.lora.rank=4", "trainer.lora"):
        assert key in [change.key for change in refusal(prepare, run_dir, "max_steps=5", override).changes]
    assert prepare(run_dir, "max_steps=5")

    assert earlier.items() < stored_settings(run_dir).items()
    assert {"answers", "fields", "lora"} < {key.rpartition(".")[2] for key in stored_settings(run_dir)}


def test_an_edit_of_an_earlier_runs_own_config_is_checked_against_its_recording(tmp_path):
    run_dir = RunDir(shutil.copytree(DATA / "format-2", tmp_path / "run"))
    run_dir.config.write_text(run_dir.config.read_text() + "\n[trainer.lora]\nrank = 4\n")

    assert [change.key for change in refusal(prepare, run_dir, "max_steps=5").changes] == ["trainer.lora"]


@pytest.mark.parametrize("damage", [b"", b'{"model.name": "the wei', bytes(200), b"\xff", b"[]", b"{}", b'{"seed": 0}'])
def test_a_damaged_identity_is_named(begin, run_dir, damage):
    check = begin()
    run_dir.identity.write_bytes(damage)

    with pytest.raises(RunError, match=r"identity\.json is damaged .* Restore it"):
        check()


@pytest.mark.parametrize("override", ["seed=1", "trainer.lora.rank=4", "trainer.loss.type=absent.py:f"])
def test_a_refused_resume_changes_no_file(tmp_path, override):
    run_dir = RunDir(shutil.copytree(DATA / "format-1", tmp_path / "run"))
    run_dir.live.mkdir()
    run_dir.lock("launcher").write_text("pid 1 on another-host")
    before = files_under(run_dir.path)

    settings = (f"--set={each}" for each in (*FREE_PORTS, "max_steps=5", override))
    rollbus("run", run_dir.config, "--out", run_dir.path, *settings, code=2)

    assert files_under(run_dir.path) == before


def test_a_job_that_is_refused_late_goes_back_to_the_settings_from_before_submit(tmp_path):
    run_dir = RunDir(shutil.copytree(DATA / "format-1", tmp_path / "run"))
    before = read_settings_files(run_dir)
    prepare(run_dir, "max_steps=5", "trainer.lr=0.5")
    leave_for_job(run_dir, before)
    assert run_dir.config_until(4).exists()

    with pytest.raises(RunError), LauncherLock(run_dir) as lock, restoring_if_refused(run_dir, lock, submitted=True):
        raise RunError("the trainer refuses")

    assert read_settings_files(run_dir) == before
    assert not run_dir.config_until(4).exists()


def test_no_setting_is_renamed_into_place_before_it_is_synced(begin, run_dir, monkeypatch):
    config, identity = begin(checkpointed=False)("trainer.lora.rank=4")
    synced, renamed, fsync, replace = [], [], os.fsync, os.replace

    def checked_replace(source, target):
        assert synced[-1] == Path(source)
        renamed.append(Path(target))
        replace(source, target)

    monkeypatch.setattr(
        os, "fsync", lambda file: (synced.append(Path(f"/proc/self/fd/{file}").readlink()), fsync(file))
    )
    monkeypatch.setattr(os, "replace", checked_replace)
    adopt(run_dir, config, identity)

    assert renamed == [run_dir.identity, run_dir.config]
    assert synced[-1] == run_dir.path
