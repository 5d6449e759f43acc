import pytest

from deploy.console.display import PlainLines
from schemas.runtime.live import EngineProgress, Progress


@pytest.fixture
def show(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr("deploy.console.display.time.monotonic", lambda: now)
    lines = PlainLines()

    def show(seconds, **progress):
        nonlocal now
        for _ in range(seconds):
            now += 1
            lines.show(Progress(max_steps=5, **progress), lambda: ["trainer: waiting for the evaluator"])
        return capsys.readouterr().out.splitlines()

    return show


def test_a_wait_after_the_last_step_is_explained_with_each_engines_weights(show):
    lines = show(15, step=5, engines=[EngineProgress("engine-0", "5-00000000")])

    assert lines == ["trainer: waiting for the evaluator; engine-0: serving 5-00000000"]


def test_an_engine_that_is_out_of_the_rotation_is_shown_with_the_reason(show):
    engines = [EngineProgress("engine-0", None, "it did not answer"), EngineProgress("engine-1", "5-00000000")]

    (line,) = show(15, step=5, engines=engines)

    assert line.endswith("engine-0: out of rotation: it did not answer; engine-1: serving 5-00000000")


def test_a_long_pause_does_not_silence_the_next_stall(show):
    show(8 * 3600, step=1, paused=True)

    assert "waiting for the evaluator" in show(1000, step=2)[-1]


def test_each_new_reason_for_a_drop_is_said_once(show):
    said = show(2, step=0, dropped={"stale": 1}) + show(2, step=0, dropped={"stale": 2, "timeout": 1})

    assert [line.partition("(")[2] for line in said] == ["stale 1)", "stale 2, timeout 1)"]


def test_truncation_is_explained_once_and_then_shown_with_each_step(show):
    first = show(4, step=1, metrics={"truncated": 0.5}, last_truncation=(1, 0.5))
    second = show(4, step=2, metrics={"truncated": 0.004}, last_truncation=(2, 0.004))

    assert "packer.max_tokens truncated 50% of step 1's samples" in first[0]
    assert second == ["step 2/5  0.4% truncated"]


def test_a_run_that_stragglers_slow_is_told_once_what_to_change(show):
    assert show(1, step=0, straggler_share=0.1) == []
    (line,) = show(3, step=0, straggler_share=0.6)

    assert "60% of the time" in line
    assert 'packer.late_groups = "train"' in line


def test_each_kl_is_shown_under_a_name_of_its_own(show):
    (line,) = show(1, step=1, metrics={"ref_kl": 0.1, "teacher_kl": 2, "mismatch_kl": 0.003})

    assert line == "step 1/5  reference KL 0.1  teacher KL 2  mismatch KL 0.003"
