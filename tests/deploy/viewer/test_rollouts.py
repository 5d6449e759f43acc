"""Reading one rollout, a task's evaluations, and the experts' load."""

import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from deploy.inspection import expert_load
from deploy.viewer.tokens import token_pieces
from tests.deploy.inspection.written_run import WrittenRun, eventful_run, sample
from tests.deploy.viewer.chat_run import FORECAST, LAYOUT, TASKS
from tests.deploy.viewer.viewing import Viewer


def said(samples):
    return [[(message["role"], message["text"]) for message in messages] for messages in samples]


def test_a_group_has_its_task_and_each_rollouts_figures(eventful):
    group = eventful.ask("attempt", group=0)

    assert (group["step"], group["prompt"], group["answer"], group["split"]) == (1, "00", "0", "even")
    assert [(each["reward"], each["advantage"], each["metrics"], each["masked"]) for each in group["rollouts"]] == [
        (1, 0.5, {"acc": 0}, False),
        (0, -0.5, {}, True),
    ]


@pytest.mark.parametrize(
    ("group", "step", "dropped", "rollouts"),
    [
        (2, 1, "env_failed", 1),
        (4, 2, "stale", 2),
        (6, 2, "skipped_easy", 0),
        (7, 3, "superseded", 2),
        (11, None, None, 2),
    ],
)
def test_a_group_that_was_not_trained_on_says_why(eventful, group, step, dropped, rollouts):
    found = eventful.ask("attempt", group=group)

    assert (found["step"], found["dropped"], found["trained"], len(found["rollouts"])) == (
        step,
        dropped,
        False,
        rollouts,
    )


def test_a_thinking_models_rollout_with_a_tool_is_a_conversation(chat):
    ((system, *messages),) = chat.ask("conversation", group=0, rollout=0)["samples"]

    assert system["role"] == "system"
    assert said([messages]) == [
        [("user", TASKS[0]["prompt"]), ("assistant", ""), ("tool", FORECAST), ("assistant", "No rain.")]
    ]
    assert messages[1]["reasoning"] == "I should ask for the forecast."
    arguments = [["city", 'Zürich "HB"'], ["days", "2"], ["units", '{"wind": ["kn"]}']]
    assert messages[1]["calls"] == [{"name": "weather", "arguments": arguments}]


def test_a_turn_across_a_weight_update_is_one_message_and_a_rewritten_history_is_another_sample(tmp_path):
    run = WrittenRun(tmp_path)
    run.finish(0, [(1.0, [sample("00=", [("1", 0), ("2", 1)], "3", "4"), sample("5=", "6")])])

    assert said(Viewer(run.path).ask("conversation", group=0)["samples"]) == [
        [("given", "00="), ("assistant", "12"), ("given", "3"), ("assistant", "4")],
        [("given", "5="), ("assistant", "6")],
    ]


def test_each_token_has_its_text_logprob_weights_and_experts(chat):
    (found,) = chat.ask("tokens", group=0, layer=3)["samples"]
    ids, pieces, (first, second) = found["ids"], found["pieces"], found["spans"]

    assert TASKS[0]["prompt"] in "".join(pieces)
    assert pieces[pieces.index("☔") - 2 :][:3] == ["", "", "☔"]
    assert "".join(pieces[second["start"] : second["end"]]).endswith("No rain.<|im_end|>")
    assert (first["weights"], second["weights"]) == ("0-0000abcd", "1-0000abcd")
    assert found["logprobs"][first["start"]] == pytest.approx(-ids[first["start"]] / 100)
    assert found["experts"] == [[8 + token % 8, 3] for token in ids[:-1]]


def test_expert_load_is_a_share_of_the_even_load(chat):
    found = chat.ask("experts", step=1)

    assert found["layers"] == list(LAYOUT.moe_layers)
    for layer, loads in zip(found["layers"], found["load"], strict=True):
        assert loads[:8] == [8 if expert == layer else 0 for expert in range(8)]
        assert sum(loads[8:]) == pytest.approx(8, abs=0.01)


def test_expert_load_counts_a_sample_of_every_group_before_a_second_of_any(chat, monkeypatch):
    monkeypatch.setattr(expert_load, "_MOST_SAMPLES", 2)
    first_samples = [chat.ask("tokens", group=group)["samples"][0] for group in (0, 1)]

    found = chat.ask("experts", step=1)

    assert (found["groups"], found["tokens"]) == (2, sum(len(each["ids"]) - 1 for each in first_samples))


def test_evaluations_are_laid_out_by_task(eventful):
    table = eventful.ask("evaluation", order="worst")

    assert table["steps"] == [0, 3]
    assert [(each["task"], each["answer"]) for each in table["tasks"]] == [(6, "12"), (5, "10")]
    assert [(score["reward"], score["failed"]) for score in table["tasks"][0]["scores"]] == [
        (0, None),
        (None, "reward_timeout"),
    ]
    assert eventful.ask("evaluation", order="fell")["tasks"][0]["task"] == 5
    assert [(each["step"], each["reward"]) for each in eventful.ask("task", env="sums", task=5)["evaluations"]] == [
        (0, 1),
        (3, 0),
    ]
    assert said(eventful.ask("conversation", evaluation=3, env="sums", task=5)["samples"]) == [
        [("given", "55="), ("assistant", "77")]
    ]


@pytest.mark.parametrize(
    ("question", "parameters", "status", "message"),
    [
        ("attempt", {"group": 99}, 404, "no result of group 99"),
        ("attempt", {"group": -1}, 400, "Expected `int` >= 0"),
        ("attempt", {}, 400, "neither a group nor an evaluation"),
        ("attempt", {"evaluation": 1}, 404, "step 1 was not evaluated; these were: 0, 3"),
        ("attempt", {"evaluation": 0, "env": "sums", "task": 1}, 404, "has no task 1 of sums"),
        ("conversation", {"group": 0, "rollout": 2}, 404, "no rollout 2"),
        ("tokens", {"group": 2}, 404, "keeps its text, and no tokens"),
        ("tokens", {"group": 0, "layer": 0}, 404, "layer 0 has no experts"),
        ("experts", {"step": 1}, 404, "its model is dense"),
        ("groups", {"sort": "colour"}, 400, "$.sort"),
        ("groups", {"first": 0}, 400, "counted from 1"),
        ("groups", {"min_reward": "nan"}, 400, "must be a number"),
        ("groups", {"limit": 10**6}, 400, "<= 1000"),
        ("metrics", {"run": "../run"}, 404, "was not given this run"),
    ],
    ids=str,
)
def test_a_question_without_an_answer_is_told_why(eventful, question, parameters, status, message):
    assert message in eventful.ask(question, status=status, **parameters)


def test_without_payloads_the_figures_stay_and_the_text_is_missed(tmp_path):
    run = eventful_run(tmp_path)
    shutil.rmtree(run.dir.payloads)
    viewer = Viewer(run.path)

    assert [each["reward"] for each in viewer.ask("attempt", group=0)["rollouts"]] == [1, 0]
    assert viewer.search(last=1, previews=True)["rows"][0]["prompt"] == "00"
    assert "is missing" in viewer.ask("conversation", group=0, status=404)
    assert "cannot be searched" in viewer.search(text="0")["problems"][0]


def test_without_its_tokenizer_a_run_shows_ids_and_says_so(tmp_path):
    run = eventful_run(tmp_path)
    run.dir.config.write_text(run.dir.config.read_text().replace("rollbus:tiny-moe", str(tmp_path)))
    viewer = Viewer(run.path)

    assert said(viewer.ask("conversation", group=0)["samples"]) == [[("given", "0 0 10"), ("assistant", "0")]]
    assert "showing token ids and no text" in viewer.summary["warnings"][0]


def test_with_no_tasks_an_environments_code_is_not_run(tmp_path):
    run = eventful_run(tmp_path)
    (tmp_path / "env.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    run.dir.config.write_text(run.dir.config.read_text().replace('tasks = "../tasks.jsonl"', 'type = "../env.py:Env"'))

    assert Viewer(run.path, loads_tasks=False).ask("attempt", group=0)["answer"] is None
    assert not (tmp_path / "ran").exists()
    Viewer(run.path).ask("attempt", group=0)
    assert (tmp_path / "ran").exists()


def test_a_lone_surrogate_in_a_task_reaches_the_page(tmp_path):
    run = WrittenRun(tmp_path)
    run.evaluate({5: 1.0})
    results = run.dir.evaluation(0) / "tasks.jsonl"
    results.write_text(results.read_text().replace('"answer": "10"', r'"answer": "a\ud800"'))

    assert Viewer(run.path).ask("evaluation")["tasks"][0]["answer"] == "a\ud800"


@pytest.mark.parametrize(
    "columns",
    [
        {"tokens": np.array([-1, 0], np.int32), "logprobs": np.zeros(2, np.float32)},
        {"tokens": np.zeros(2, np.float32), "logprobs": np.zeros(2, np.float32)},
        {"tokens": np.zeros(2, np.int32)},
    ],
)
def test_a_malformed_group_is_listed_and_says_why_it_has_no_text(tmp_path, columns):
    run = WrittenRun(tmp_path)
    run.drop(run.finish(0, [(float("nan"), [(sample("0", "0")[0], columns)])]), "malformed")
    run.finish(1, [(1.0, "2")])
    run.commit()
    viewer = Viewer(run.path)

    rows = viewer.search(previews=True, sort="reward")["rows"]
    assert [(row["fate"], row["rewards"], row["reply"]) for row in rows] == [
        ("trained", [1], "2"),
        ("malformed", [None], ""),
    ]
    assert viewer.groups(text="=") == [1]
    assert "has no valid" in viewer.ask("tokens", group=0, status=404)


def test_stray_bytes_under_byte_fallback_spoil_no_other_token():
    word, umbrella = 256, list("☔".encode())
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": word}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)

    assert token_pieces([word, *umbrella, 0xE2, word, word], tokenizer) == ["a", "", "", "☔", "", "\ufffd a", " a"]
    assert [piece for piece in token_pieces([0xFF] * 128, tokenizer) if piece] == ["\ufffd" * 64] * 2
