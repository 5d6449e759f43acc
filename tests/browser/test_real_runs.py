"""A researcher's day, on real runs: a reward that is wrong from step 4 on, and a fork that mends it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser.looking import chart, enter, point_at_step, rows_of, visit, wait_for_drawing
from tests.deploy.launching import EXAMPLES, files_under, read_metrics
from tests.deploy.viewer.viewing import serving

pytestmark = pytest.mark.browser
EXAMPLE = EXAMPLES / "last_digit"
GOOD_STEPS, LAST_STEP = 3, 6
GATED_LOSS = Path(__file__).parents[1] / "deploy" / "gated_loss.py"


def rollbus(*arguments):
    done = subprocess.run([sys.executable, "-m", "deploy", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The fork has yet to train, and does so only while the file `gate` exists."""
    runs = tmp_path_factory.mktemp("runs")
    train = ["run", EXAMPLE / "config.toml", "--out", runs / "parent"]
    train += [f"--set=trainer.loss.type={GATED_LOSS}:loss", f"--set=trainer.loss.args={{gates='{runs}', gate='gate'}}"]
    (runs / "gate").touch()
    rollbus(*train, f"--set=max_steps={GOOD_STEPS}")
    rollbus(*train, f"--set=max_steps={LAST_STEP}", "--set=env.digits.reward=reward.py:rewritten")
    rollbus("fork", runs / "parent", f"--step={GOOD_STEPS}", "--out", runs / "mended", "--no-run")
    (runs / "gate").unlink()
    return runs


@pytest.fixture(scope="module")
def url(runs):
    before = files_under(runs / "parent")
    with serving(runs / "parent", runs / "mended") as url:
        yield url
    assert files_under(runs / "parent") == before


def wrongly_rewarded(page):
    return [row for row in rows_of(page, "Groups") if row["Best reply"] != row["Expected"]]


def test_the_step_where_a_reward_went_wrong_is_found_and_one_of_its_rollouts_is_read(page, url):
    visit(page, url, "curves?hide=mended")
    point_at_step(page, "reward_mean", GOOD_STEPS + 1, LAST_STEP)
    expect(chart(page, "reward_mean").locator(".readout")).to_contain_text("reward.py:rewritten")
    page.mouse.down()
    page.mouse.up()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Step {GOOD_STEPS + 1}")

    enter(page, "Reward from", 1)
    wait_for_drawing(page, "min_reward=1")
    wrong = wrongly_rewarded(page)
    page.get_by_role("link", name="Previous step").click()
    wait_for_drawing(page, f"first={GOOD_STEPS}")
    assert rows_of(page, "Groups")
    assert (bool(wrong), wrongly_rewarded(page)) == (True, [])

    page.go_back()
    page.locator(f'[data-key="group {wrong[0]["Group"]}"]').click()
    rewarded = page.get_by_role("article").first
    expect(rewarded.get_by_role("heading", level=3)).to_contain_text("reward 1")
    prompt, reply = rewarded.locator(".message pre").all_text_contents()
    expect(page.locator(".expected pre")).to_have_text(prompt[2])
    assert reply == prompt[1] != prompt[2]
    expect(page.get_by_role("article").last.get_by_role("heading", level=3)).to_contain_text("reward 0")


def test_a_live_fork_is_followed_without_reloading_and_compared_with_its_parent(page, url, runs):
    visit(page, url, "curves")
    page.evaluate("window.neverReloaded = true")
    mended = page.locator(".run", has_text="mended")
    expect(mended).to_contain_text(f"stopped, step {GOOD_STEPS} of {LAST_STEP}")
    expect(page.locator(".marks")).to_contain_text(f"forked from {runs / 'parent'} at step {GOOD_STEPS}")

    command = [sys.executable, "-m", "deploy", "run", runs / "mended" / "config.toml", "--out", runs / "mended"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as training:
        expect(mended).to_contain_text("running")
        (runs / "gate").touch()
        expect(mended).to_contain_text(f"finished, step {LAST_STEP} of {LAST_STEP}")
    assert training.returncode == 0
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")

    def readout(step):
        entropies = {name: read_metrics(runs / name)[step - 1]["entropy"] for name in ("parent", "mended")}
        return "".join(f"{name} {value:.4g}" for name, value in entropies.items())

    entropy = chart(page, "entropy")
    expect(entropy.locator(".readout")).to_have_text("latest" + readout(LAST_STEP))
    assert page.evaluate("window.neverReloaded")
    for step in GOOD_STEPS, LAST_STEP - 1:
        point_at_step(page, "entropy", step, LAST_STEP)
        expect(entropy.locator(".readout")).to_have_text(f"step {step}{readout(step)}")
    expect(page.locator(".marks li")).to_have_count(2)  # The fork and the parent's change. Neither is a restart.

    page.get_by_role("link", name="Config").click()
    wait_for_drawing(page, "config")
    rewards = {"parent": "rewritten", "mended": "last_digit"}
    shown = {name: json.dumps(f"{EXAMPLE}/reward.py:{function}") for name, function in rewards.items()}
    assert rows_of(page, "Settings") == [{"Key": "env.digits.reward", **shown}]


def test_the_keyboard_alone_leads_from_a_curve_to_a_token(page, url):
    def tab_to(locator):
        for _ in range(60):
            page.keyboard.press("Tab")
            if locator.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"Tab never reaches {locator}")

    visit(page, url, "curves?hide=mended")
    tab_to(chart(page, "reward_mean").locator(".plot"))
    for key in "Home", "ArrowRight", "+":
        page.keyboard.press(key)
    wait_for_drawing(page, "to=4")
    page.keyboard.press("Enter")
    wait_for_drawing(page, "first=2")
    tab_to(page.locator('[data-key^="group "]').first)
    page.keyboard.press("Enter")
    wait_for_drawing(page, "rollout?")
    tab_to(page.get_by_label("Show as"))
    page.keyboard.press("End")
    wait_for_drawing(page, "show=expert")
    tab_to(page.locator(".tokens").first)
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowLeft")

    expect(page.locator(".token-readout").first).to_have_text(
        re.compile(r'token \d · id 10 · "=" · given · experts \d, \d')
    )


def test_dragging_zooms_and_smoothing_redraws_and_both_are_in_the_address(page, url):
    def picture():
        return chart(page, "reward_mean").locator("canvas").evaluate("canvas => canvas.toDataURL()")

    visit(page, url, "curves?hide=mended")
    whole = picture()
    point_at_step(page, "reward_mean", 2.5, LAST_STEP)
    page.mouse.down()
    point_at_step(page, "reward_mean", 4.5, LAST_STEP)
    page.mouse.up()
    wait_for_drawing(page, "from=2&to=5")
    zoomed = picture()
    page.get_by_label("Smoothing").fill("0.8")
    wait_for_drawing(page, "smooth=0.8")
    smoothed = picture()
    page.reload()
    wait_for_drawing(page, "smooth=0.8")

    assert len({whole, zoomed, smoothed}) == 3
    assert picture() == smoothed
    average = "import('./static/numbers.js').then(module => module.smoothed([1, 2, 4], [3, 0, 1], 0.5))"
    assert page.evaluate(average) == pytest.approx([3, 1, 1])


def test_an_evaluated_task_is_followed_over_time_to_a_rollout(page, url):
    visit(page, url, "evaluations?run=parent&order=best")
    best = rows_of(page, "Tasks")[0]
    assert best[f"Step {LAST_STEP}"] == "1"

    page.get_by_role("table", name="Tasks").get_by_role("link").first.click()
    wait_for_drawing(page, "task?")
    assert rows_of(page, "Evaluations")[-1] == {
        "Evaluation": f"Step {LAST_STEP}",
        "Mean reward": "1",
        "Passed": "1 of 1",
    }
    page.get_by_role("link", name=f"Step {LAST_STEP}", exact=True).click()

    expect(page.locator('[data-role="assistant"] pre').first).to_have_text(best["Expected"])


def test_the_parts_of_the_steps_time_add_up(page, url, runs):
    visit(page, url, "time?run=parent&from=2&to=3")
    steps = read_metrics(runs / "parent")[1:3]

    share = sum(line["train_s"] for line in steps) / sum(line["step_s"] for line in steps)
    assert float(rows_of(page, "Time by part")[0]["Share"].rstrip("%")) == pytest.approx(100 * share, abs=0.06)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_view_opens_from_its_address_and_fits_a_small_laptop(page, url, theme):
    views = ["curves", "groups", "groups?first=1&text=7&sort=reward", "rollout?group=0&show=weights", "drops"]
    views += ["task?env=digits&task=3", "evaluations", "experts", "time", "config?all=true"]
    page.set_viewport_size({"width": 1024, "height": 640})
    page.emulate_media(color_scheme=theme)

    for view in views:
        visit(page, url, view)

        assert page.get_by_role("alert").text_content() == "", view
        assert page.locator("main .results").last.text_content(), view
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), view
        assert page.evaluate("getComputedStyle(document.body).colorScheme") == theme
