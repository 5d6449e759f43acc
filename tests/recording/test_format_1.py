"""The committed run of format 1, which every later version must open whole."""

import json
import re
import shutil

import pytest

from bus.recording.history import History
from schemas.config.loading import dump_config, load_config
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import assert_whole, read_metrics, rollbus


def inspect(recording, *options):
    return json.loads(rollbus("inspect", recording, "--json", *options))


def test_its_books_balance(recording):
    books = json.loads(rollbus("audit", recording, "--json"))

    assert books.pop("opened") == 16 + books["dropped"]["odd"] + books["dropped"].get("stale", 0) + books.pop("pending")
    assert (books["steps"], books["trained"], books["trained_twice"]) == (4, 16, 0)


def test_it_shows_its_timeline_its_steps_and_each_rollout(recording):
    timeline, step = inspect(recording)["timeline"], inspect(recording, "--step", 3)
    group = step["groups"][0]
    rollout = inspect(recording, "--group", group["group"], "--rollout", 2)

    assert [entry["metrics"] for entry in timeline if entry["kind"] == "step"] == read_metrics(recording)
    assert {entry["kind"] for entry in timeline} == {
        "step",
        "weights",
        "update",
        "checkpoint",
        "evaluation",
        "pause",
        "resume",
        "finished",
    }
    assert sum(sum(each["rewards"]) for each in step["groups"]) / 16 == pytest.approx(step["metrics"]["reward_mean"])
    assert [engine["name"] for engine in step["engines"]] == ["engine-0"]
    [sample] = rollout["samples"]
    assert sample["text"].startswith(f"{group['task']:03}=")
    assert (rollout["reward"], len(sample["routes"])) == (group["rewards"][2], len(sample["tokens"]) - 1)
    for options in [], ["--step", 3], ["--group", group["group"]], ["--group", group["group"], "--rollout", 2]:
        assert group["weight_versions"][0] in rollbus("inspect", recording, *options)
    assert "has no step 9; it has steps 1 to 4" in rollbus("inspect", recording, "--step", 9, code=2)


def test_without_its_model_it_exports_ids(recording):
    shutil.rmtree(recording / "model")
    (recording / "model").mkdir()

    lines = [json.loads(line) for line in rollbus("export", recording, "--step", 1).splitlines()]

    assert len(lines) == 16
    assert all(line["samples"][0]["tokens"] and line["samples"][0]["text"] is None for line in lines)


def test_a_bundle_of_its_last_step_replays_from_its_checkpoint_to_the_same_losses_elsewhere(
    recording, tmp_path, launch
):
    expected = read_metrics(recording)[2:]
    assert "steps 3 to 4" in rollbus("export", recording, "--bundle", "--step", 4, "--out", tmp_path / "bundle")
    model, bundle = (recording / "model").rename(tmp_path / "model"), (tmp_path / "bundle").rename(tmp_path / "sent")
    shutil.rmtree(recording)

    run = launch(f"model.name={model}", command=("replay", bundle))

    assert run.wait() == 0, run.output
    for name in "step", "loss", "grad_norm":
        assert [line[name] for line in run.metrics] == pytest.approx([line[name] for line in expected], abs=1e-4)
    assert json.loads(rollbus("audit", run.out, "--json"))["trained"] == 8


def test_it_resumes(recording, launch):
    run = launch(
        "max_steps=5", "env.reverse.type=reverse_digits", command=("run", recording / "config.toml"), out=recording.name
    )

    assert run.wait() == 0, run.output
    assert assert_whole(run, 5)["trained"] == 20
    # The schedule of its first four steps was that of four steps.
    rollbus("export", recording, "--bundle", "--step", 4, "--out", recording.with_name("bundle"))
    assert load_config(recording.with_name("bundle") / "config.toml").max_steps == 4


def test_a_replay_names_the_earliest_step_within_reach_and_refuses_what_would_change_nothing(recording, tmp_path):
    replay = ["replay", recording, "--out", tmp_path / "out"]
    assert "packer.max_policy_lag would change nothing" in rollbus(*replay, "--set", "packer.max_policy_lag=5", code=2)
    (recording / "payloads" / History(RunDir(recording)).groups_of(1)[0].payload.name).unlink()

    for options in ["--from", 2], ["--to", 2]:
        assert "the earliest step that it can reach is 3" in rollbus(*replay, *options, code=2)
    assert not (tmp_path / "out").exists()


def test_in_its_report_and_in_the_terminal_model_text_stays_text(recording):
    tokenizer = json.loads((recording / "model" / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["<script>\x1b[2J\u202e"] = tokenizer["model"]["vocab"].pop("=")
    (recording / "model" / "tokenizer.json").write_text(json.dumps(tokenizer))

    rollbus("report", recording)

    page = (recording / "report.html").read_text()
    assert "&lt;script&gt;\\x1b[2J\\u202e" in page
    assert not re.search(r"<script|https?://|\x1b", page)
    assert re.findall(r"<h2>([A-Z][\w ]+\w)", page) == [
        "Reward",
        "Entropy",
        "Sampled tokens in a rollout",
        "Share of rollouts out of tokens",
        "Gradient norm",
        "Loss",
        "Learning rate",
        "KL from the engines to the trainer",
        "Share of routers that would choose otherwise",
        "Lag",
        "Share of samples cut by the packer",
        "Seconds of a step",
        "Evaluation of step 4",
        "Expert load by layer",
        "Timeline",
        "Best rollouts",
        "Worst rollouts",
    ]
    assert "paused for" in page
    shown = rollbus("inspect", recording, "--group", inspect(recording, "--step", 1)["groups"][0]["group"])
    assert "\\x1b[2J" in shown


def test_a_replay_of_llmds_prefill_and_decode_keeps_its_routes_without_routing_replay(recording, tmp_path, monkeypatch):
    config = RunDir(recording).config
    shape = ["inference.router=llm-d", "inference.deployment.type=disaggregated"]
    config.write_text(dump_config(load_config(config, shape)))
    monkeypatch.setattr("deploy.local.launcher.launch", lambda *_: 0)

    rollbus("replay", recording, "--out", tmp_path / "replay", "--set", "trainer.replay_routes=false")

    assert load_config(RunDir(tmp_path / "replay").config).with_routes
