"""What the viewer serves and refuses, and what it says of a run that is empty, damaged or gone."""

import errno
import shutil
import socket
from pathlib import Path

import pytest

from bus.recording.segments import Segments
from deploy.viewer import watched_run
from deploy.viewer.directories import find_runs
from schemas.runtime.run_dir import RunDir
from tests.deploy.inspection.written_run import CONFIG, eventful_run
from tests.deploy.launching import files_under, read_metrics, rollbus
from tests.deploy.viewer.viewing import Viewer

DATA = Path(__file__).parents[2] / "data"


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:7655", "10.0.0.5", "hub.example"]
)
def test_a_tunnel_an_address_and_a_named_proxy_are_answered(eventful, host):
    client = Viewer(eventful.run_dir.path, allowed_hosts=["Hub.example"]).client

    assert client.get("/api/runs", headers={"host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "x@localhost", "[", ""]
)
@pytest.mark.parametrize("path", ["/", "/api/runs", "/static/app.js"])
def test_another_host_name_is_refused(eventful, host, path):
    response = eventful.client.get(path, headers={"host": host})

    assert (response.status_code, "--allow-host" in response.text) == (421, True)


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_only_reading_is_allowed(eventful, method):
    assert eventful.client.request(method, "/api/runs").status_code == 405


@pytest.mark.parametrize(
    "path",
    [
        "/credential",
        "/run/credential",
        "/static/%2e%2e/app.py",
        "/static/..%2fapp.py",
        "/static/app.py",
        "/api/credential",
    ],
)
def test_no_other_file_is_served(eventful, path):
    assert eventful.client.get(path).status_code == 404
    assert eventful.client.get(f"/static/{eventful.run_dir.credential_file}").status_code == 404


def test_the_page_is_served_under_any_prefix_and_may_load_nothing_from_elsewhere(eventful):
    page = eventful.client.get("/node/gpu-1/7655/")

    assert 'src="static/app.js"' in page.text
    assert "default-src 'self'" in page.headers["content-security-policy"]
    assert "javascript" in eventful.client.get("/node/gpu-1/7655/static/app.js").headers["content-type"]
    assert eventful.client.get("/node/gpu-1/7655/api/runs").json()["runs"][0]["last_step"] == 3


def test_the_config_leaves_out_the_keys_that_hold_secrets(tmp_path):
    run = eventful_run(tmp_path)
    secrets = '[bus]\nurl = "nats://me:secret@host"\n[inference]\nengine = "vllm"\nvllm.env.TOKEN = "secret"\n'
    run.dir.config.write_text(CONFIG + secrets)

    config = Viewer(run.path).ask("config")

    assert config["max_steps"] == "9"
    assert "secret" not in str(config)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3", "format-4"])
def test_every_stored_format_is_shown_whole_and_left_unchanged(tmp_path, name):
    directory = shutil.copytree(
        DATA / name, tmp_path / name, ignore=shutil.ignore_patterns("checkpoints", "__pycache__")
    )
    before, viewer, metrics = files_under(directory), Viewer(directory, loads_tasks=False), read_metrics(directory)

    curve = viewer.ask("curves", names="reward_mean\nloss")["reward_mean"]
    rows = viewer.search(fate="trained", previews=True, limit=100)["rows"]

    assert (viewer.summary["problem"], viewer.summary["warnings"]) == ("", [])
    assert curve == {"steps": [line["step"] for line in metrics], "values": [line["reward_mean"] for line in metrics]}
    assert {row["step"] for row in rows} == set(curve["steps"])
    assert all(row["prompt"] for row in rows)
    assert viewer.ask("tokens", group=rows[0]["group"], layer=1)["samples"][0]["experts"]
    assert viewer.ask("experts", step=1)["tokens"]
    assert files_under(directory) == before


def test_drops_are_counted_by_step(eventful):
    drops = eventful.ask("drops")

    assert drops["steps"] == [1, 2, 3]
    assert drops["counts"]["env_failed"] == [1, 0, 0]
    assert drops["counts"]["stale"] == [0, 1, 0]
    assert drops["counts"]["superseded"] == [0, 0, 3]


def test_a_bundles_first_step_is_not_given_the_drops_of_all_steps_before_it():
    viewer = Viewer(DATA / "format-4-lora" / "bundle", loads_tasks=False)

    assert viewer.ask("drops") == {"steps": [], "counts": {}}
    assert viewer.groups(first=3) == [7, 9]


def test_a_run_that_has_not_started_says_so(tmp_path):
    run_dir = RunDir(tmp_path)
    run_dir.create()
    viewer = Viewer(tmp_path)

    assert (viewer.summary["state"], viewer.ask("metrics")["names"]) == ("not started", [])
    assert "has recorded no training" in viewer.ask("groups", status=404)


def test_a_run_that_was_seen_half_deleted_is_said_to_be_gone(tmp_path):
    run = eventful_run(tmp_path)
    viewer = Viewer(run.path)
    shutil.rmtree(run.path)
    run.path.mkdir()
    assert viewer.summary["state"] == "not started"

    run.path.rmdir()

    assert "no longer exists" in viewer.summary["problem"]


def test_a_directory_of_evaluations_alone_is_shown(tmp_path):
    run = eventful_run(tmp_path)
    shutil.rmtree(run.dir.recording)
    viewer = Viewer(run.path)

    assert (viewer.summary["state"], viewer.summary["evaluated_steps"]) == ("evaluated", [0, 3])
    assert viewer.ask("attempt", evaluation=0, env="sums", task=5)["prompt"] == "55"


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        (lambda run_dir: shutil.rmtree(run_dir.path), "no longer exists"),
        (lambda run_dir: (run_dir.recording / "000002.log").write_bytes(b"other"), "is not a rollbus recording"),
        (lambda run_dir: run_dir.config.write_text("max_steps ="), "config.toml"),
        (lambda run_dir: (run_dir.metrics.touch(), shutil.rmtree(run_dir.recording)), "is missing or empty"),
    ],
)
def test_a_run_that_breaks_while_it_is_shown_names_the_cause(tmp_path, harm, problem):
    run = eventful_run(tmp_path)
    run.dir.recording_index.unlink(missing_ok=True)
    viewer = Viewer(run.path)
    assert viewer.summary["state"] == "stopped"

    harm(run.dir)

    assert viewer.summary["state"] == "unreadable"
    assert problem in viewer.summary["problem"]


def test_a_run_is_read_again_after_a_fault_that_passes(tmp_path, monkeypatch):
    def fail(segments):
        raise OSError(errno.ESTALE, "Stale file handle", "recording")

    viewer = Viewer(eventful_run(tmp_path).path)
    with monkeypatch.context() as patches:
        patches.setattr(Segments, "end", fail)
        assert viewer.summary["problem"] == "cannot read recording: Stale file handle"
    monkeypatch.setattr(watched_run, "_RETRY_S", 0)

    assert (viewer.summary["problem"], viewer.summary["last_step"]) == ("", 3)


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.write_text("{"),
        lambda path: path.write_text('{"weights": "x"}'),
        lambda path: path.write_text('{"weights": "0-0000abcd", "eval/sums/reward_mean": "x"}'),
        lambda path: (path.unlink(), path.mkdir()),
    ],
)
def test_damaged_evaluations_leave_the_training(tmp_path, harm):
    run = eventful_run(tmp_path)
    harm(run.dir.evaluations)
    viewer = Viewer(run.path)

    assert "eval.jsonl" in viewer.summary["warnings"][0]
    assert viewer.groups(first=3) == [10]
    assert viewer.ask("task", env="sums", task=0)["evaluations"] == []


def test_runs_are_named_by_as_much_of_their_paths_as_tells_them_apart(tmp_path):
    for name in "a/run", "b/run", "b/other":
        RunDir(tmp_path / name).create()
    (tmp_path / "b" / "notes").mkdir()

    assert list(find_runs([tmp_path / "a/run", tmp_path / "b", tmp_path / "b/other"])) == ["a/run", "other", "b/run"]


def test_the_command_refuses_what_is_no_run_and_a_port_in_use(tmp_path, eventful):
    assert "missing does not exist" in rollbus("view", tmp_path / "missing", code=2)
    assert "holds no run" in rollbus("view", tmp_path, code=2)
    assert "is not a directory" in rollbus("view", eventful.run_dir.config, code=2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in rollbus(
            "view", eventful.run_dir.path, f"--port={port}", code=2
        )
