import io

import pytest
from rich.console import Console
from rich.live import Live

from deploy.console.display import Moment, Panel, PlainLines
from deploy.console.reward_trend import read_recent_rewards, trend_lines
from schemas.runtime.live import EngineProgress, Progress

WAITS = ["trainer: waiting for the evaluator"]


@pytest.fixture
def show(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr("deploy.console.display.time.monotonic", lambda: now)
    lines = PlainLines()

    def show(seconds, **progress):
        nonlocal now
        for _ in range(seconds):
            now += 1
            lines.show(Moment(Progress(max_steps=5, **progress), read_waits=lambda: WAITS))
        return capsys.readouterr().out.splitlines()

    return show


def test_a_wait_after_the_last_step_is_explained_with_each_engines_weights(show):
    lines = show(35, step=5, engines=[EngineProgress("engine-0", "5-00000000")])

    assert lines == ["no new step for 0:00:30", f"  {WAITS[0]}", "  engine-0: serving 5-00000000"]


def test_an_engine_that_is_out_of_the_rotation_is_shown_with_the_reason(show):
    engines = [EngineProgress("engine-0", None, "it did not answer"), EngineProgress("engine-1", "5-00000000")]

    lines = show(35, step=5, engines=engines)

    assert lines[-2:] == ["  engine-0: out of rotation: it did not answer", "  engine-1: serving 5-00000000"]


def test_steps_that_are_slow_but_steady_are_no_stall_and_one_that_takes_twice_as_long_is(show):
    show(1200, step=1)

    assert show(1200, step=2) + show(2300, step=3) == ["step 2/5", "step 3/5"]
    assert show(200, step=3) == ["no new step for 0:40:00", f"  {WAITS[0]}"]


def test_a_long_pause_is_no_stall_and_does_not_silence_the_next_one(show):
    assert set(show(8 * 3600, step=1, paused=True)) == {"step 1/5  paused"}

    assert f"  {WAITS[0]}" in show(40, step=2)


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

    assert line == "step 1/5  KL to reference 0.1  KL to teacher 2  KL engine vs trainer 0.003"


@pytest.mark.parametrize("columns", [80, 120])
def test_the_panel_shows_every_figure_whole_and_no_wait_of_a_healthy_run(columns):
    metrics = {"reward_mean": 0.5, "sampled_reward_mean": 0.75, "entropy": 1.234, "completion_tokens": 12345.6}
    metrics |= {"loss": -0.25, "grad_norm": 0.01234, "policy_lag": 1, "ref_kl": 0.0012, "teacher_kl": 0.0034}
    progress = Progress(
        step=1200,
        max_steps=2000,
        metrics=metrics | {"mismatch_kl": 5.6e-05},
        tokens_per_s=123456,
        seconds_left=3600,
        opened=64,
        engines=[EngineProgress("engine-0", "1200-00000000")],
    )
    live = Live(console=Console(file=io.StringIO()), auto_refresh=False)
    screen = Console(file=io.StringIO(), width=columns)

    Panel(live).show(Moment(progress, read_waits=lambda: WAITS, read_rewards=lambda: [0, 0.25, 1]))
    screen.print(live.renderable)

    assert screen.file.getvalue().splitlines()[1:] == [
        "step 1200/2000  reward 0.500  all sampled 0.750",
        "entropy 1.23  length 12,345.6  loss -0.2500  grad norm 0.0123  lag 1.0",
        "KL to reference 0.0012  KL to teacher 0.0034  KL engine vs trainer 5.6e-05",
        "123,456 tokens/s  1:00:00 left",
        "reward over the last 3 steps: 0.000 ▁▃█ 1.000",
        "groups: 64 opened, 0 pending, 0 dropped",
        "engine-0: serving 1200-00000000",
    ]


def test_the_trend_has_the_last_hundred_steps_counts_filtered_groups_and_skips_a_torn_line(run_dir):
    lines = (f'{{"step": {step}, "reward_mean": 7, "sampled_reward_mean": {step}}}\n' for step in range(1, 301))
    run_dir.metrics.write_text("".join(lines))
    assert trend_lines(read_recent_rewards(run_dir)) == [
        "reward over the last 100 steps: 203.000 ▁▁▂▂▂▃▃▄▄▄▅▅▅▆▆▇▇▇██ 298.000"
    ]

    run_dir.metrics.write_text('{"reward_mean": 1}\n{"reward_mean": null}\n{"reward_mean": 0.')
    assert read_recent_rewards(run_dir) == [1]
