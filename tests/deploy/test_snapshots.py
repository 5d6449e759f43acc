"""A run fixes each model on the hub to one snapshot, and then needs no hub."""

import re
import shutil
import socket
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, hf_api
from safetensors.numpy import load_file, save_file
from transformers.utils.hub import hf_api as transformers_client

from deploy.inspection.decoding import load_decoder
from deploy.startup.prepare import LauncherLock, prepare_run
from deploy.startup.snapshots import require_snapshots_here
from schemas.config.loading import dump_config, load_config
from schemas.config.model import TINY_MODEL, ModelConfig
from schemas.config.run import demo_config_path
from schemas.errors import ModelError, RunError
from schemas.model.teacher import teacher_as_served
from schemas.model.tokenizer import load_tokenizer
from schemas.runtime.mode import EVALUATION, RunMode
from schemas.runtime.run_dir import RunDir
from tests.hub import Hub

TRAIN = RunMode("train", 10)
STUDENT, TEACHER = "acme/student", "acme/teacher"
DISTIL = (f"teacher.name={TEACHER}", "trainer.loss.distill_coef=1")


def use_endpoint(monkeypatch, url):
    # transformers keeps the client that it first makes, so that client must exist before the endpoint changes.
    monkeypatch.setattr(transformers_client(), "endpoint", url)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(hf_api.api, "endpoint", url)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        use_endpoint(monkeypatch, hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub
    huggingface_hub.close_session()


@pytest.fixture
def push(hub, tmp_path):
    """Give a model on the hub new weights, all of one value."""

    def push(name, value):
        directory = shutil.copytree(ModelConfig(name=TINY_MODEL).source, tmp_path / "upload", dirs_exist_ok=True)
        save_file({"a": np.full(100, value)}, directory / "model.safetensors")
        (directory / "LICENSE").write_text("Use it kindly.")
        return hub.push(name, directory)

    push(STUDENT, 1)
    push(TEACHER, 2)
    return push


@pytest.fixture
def start(push, run_dir):
    """Go through a launcher's start with a user's config, and return the config that the run's processes would load."""

    def start(*overrides, mode=TRAIN, run_dir=run_dir):
        config = load_config(demo_config_path(), [f"model.name={STUDENT}", *overrides], evaluating=mode.only_evaluates)
        with LauncherLock(run_dir) as lock:
            prepared = prepare_run(config, run_dir, mode, lock)
        if mode.trains:
            run_dir.recording.mkdir(exist_ok=True)
        assert load_config(run_dir.config) == prepared
        return prepared

    return start


def value_of(model):
    assert model.source == model.directory
    return load_file(Path(model.source, "model.safetensors"))["a"][0]


def values_of(config):
    return value_of(config.model), value_of(teacher_as_served(config).model)


def test_a_run_keeps_its_snapshots_when_the_hub_moves_on_and_a_new_run_takes_the_latest(hub, push, start, tmp_path):
    first = start(*DISTIL)
    push(STUDENT, 3)
    push(TEACHER, 4)
    other = start(*DISTIL, run_dir=RunDir(tmp_path / "other"))
    hub.requests.clear()

    resumed = start(*DISTIL)
    load_tokenizer(resumed.model)

    assert (values_of(first), values_of(other), values_of(resumed)) == ((1, 2), (3, 4), (1, 2))
    assert not hub.requests
    assert resumed.model.name == STUDENT
    assert Path(resumed.model.directory, "LICENSE").exists()


@pytest.mark.parametrize("mode", [EVALUATION, RunMode("serve", 0)], ids=lambda mode: mode.name)
def test_a_model_that_is_only_served_or_scored_has_a_snapshot_and_its_teacher_is_not_fetched(hub, start, mode):
    assert value_of(start(*DISTIL, mode=mode).model) == 1
    assert not [line for line in hub.requests if TEACHER in line]


@pytest.mark.parametrize("fault", ["refused", "silent", "absent", "proxy", "no files", "offline"])
def test_a_new_run_of_a_cached_model_starts_without_the_hub(hub, push, start, fault, tmp_path, monkeypatch, capsys):
    start(run_dir=RunDir(tmp_path / "earlier"))
    push(STUDENT, 3)
    hub.requests.clear()
    hub.fault = "refused" if fault == "proxy" else fault
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if fault in ("absent", "proxy"):
            use_endpoint(monkeypatch, f"https://127.0.0.1:{closed.getsockname()[1]}")
        if fault == "proxy":
            for name in "no_proxy", "NO_PROXY":
                monkeypatch.delenv(name, raising=False)
            monkeypatch.setenv("https_proxy", hub.url)
            huggingface_hub.close_session()
        if fault == "silent":
            monkeypatch.setattr("deploy.startup.hub._ANSWER_TIMEOUT_IF_CACHED_S", 0.2)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")

        assert value_of(start().model) == 1

    assert ("using the cached snapshot" in capsys.readouterr().out) == (fault != "offline")
    if fault != "no files":
        assert len(hub.requests) == (0 if fault in ("absent", "offline") else 1)


def test_a_download_that_was_cut_short_is_no_cached_model(hub, start, tmp_path):
    Path(start(run_dir=RunDir(tmp_path / "earlier")).model.directory, "model.safetensors").unlink()
    hub.fault = "refused"

    with pytest.raises(ModelError, match="has no complete copy of it, and the hub did not give it"):
        start()
    hub.fault = None
    assert value_of(start().model) == 1


def test_a_run_that_has_moved_away_from_its_cache_fetches_its_own_commit(hub, push, start, tmp_path, monkeypatch):
    first = start(*DISTIL)
    push(STUDENT, 3)
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another cache"))
    with pytest.raises(RunError, match=r"does not see acme/student in .* set HF_HOME"):
        require_snapshots_here(first, TRAIN)
    hub.fault = "refused"
    with pytest.raises(ModelError, match=f"the run uses commit {Path(first.model.snapshot).name} of acme/student"):
        start(*DISTIL)
    hub.fault = None

    assert values_of(start(*DISTIL)) == (1, 2)

    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str((tmp_path / "another cache").rename(tmp_path / "moved")))
    assert values_of(start(*DISTIL)) == (1, 2)
    assert not hub.requests


@pytest.mark.parametrize("mode", [TRAIN, RunMode("replay", 10)], ids=lambda mode: mode.name)
def test_a_run_from_before_snapshots_finds_its_own_in_the_cache(hub, push, start, run_dir, tmp_path, mode):
    start()
    run_dir.config.write_text(dump_config(load_config(demo_config_path(), [f"model.name={STUDENT}"])))
    push(STUDENT, 3)
    start(run_dir=RunDir(tmp_path / "other"))
    hub.requests.clear()

    assert value_of(start(mode=mode).model) == 1
    assert not hub.requests


def test_a_snapshot_does_not_outlive_its_name(start, run_dir, tmp_path):
    start(*DISTIL)

    renamed = load_config(run_dir.config, [f"model.name={tmp_path / 'upload'}", "teacher.name=acme/other"])

    assert renamed.model.source == str(tmp_path / "upload")
    assert teacher_as_served(renamed).model.source == "acme/other"
    with pytest.raises(RunError, match=r"another model\.name"):
        start(*DISTIL, f"model.name={TEACHER}")


def test_a_teacher_that_the_hub_lacks_is_named_by_its_own_key(start):
    with pytest.raises(ModelError, match=r"^teacher\.name: acme/absent is not a directory"):
        start(*DISTIL, "teacher.name=acme/absent")


def test_a_recording_from_another_machine_shows_text_with_this_machines_cache(start):
    model = start().model
    elsewhere = model.model_copy(update={"snapshot": f"/absent{model.snapshot}"})

    assert load_decoder(elsewhere, pytest.fail)([1, 2]) == load_tokenizer(model).backend_tokenizer.decode([1, 2])


def test_a_download_that_fails_leaves_the_cached_model_for_later_runs(hub, push, start, tmp_path):
    start(run_dir=RunDir(tmp_path / "first"))
    push(STUDENT, 3)
    hub.fault = "no files"
    start(run_dir=RunDir(tmp_path / "second"))

    assert value_of(start().model) == 1


def test_a_complete_snapshot_that_the_caches_main_has_moved_on_from_is_offered_and_not_taken(
    hub, push, start, tmp_path
):
    complete = start(run_dir=RunDir(tmp_path / "earlier")).model.snapshot
    push(STUDENT, 3)
    huggingface_hub.hf_hub_download(STUDENT, "config.json")  # As loading only the model's config or tokenizer does.
    hub.fault = "refused"

    with pytest.raises(ModelError, match=f"set model.name to {re.escape(complete)}"):
        start()
    assert value_of(start(f"model.name={complete}").model) == 1
