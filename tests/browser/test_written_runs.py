"""The page on written runs, whose every text is known: markup, tools, a proxy, and what can go wrong."""

import http.client
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from schemas.runtime.run_dir import RunDir
from tests.browser.looking import chart, enter, point_at_step, rows_of, visit, wait_for_drawing
from tests.deploy.inspection.written_run import WrittenRun, eventful_run
from tests.deploy.viewer.chat_run import FORECAST, MARKUP, chat_run
from tests.deploy.viewer.viewing import serving

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("written")


@pytest.fixture(scope="module")
def growing(folder):
    return WrittenRun(folder / "growing")


@pytest.fixture(scope="module")
def wide(folder):
    """One step of 30 groups, of which the first has 64 rollouts."""
    run = WrittenRun(folder / "wide")
    for group in range(30):
        run.finish(0, [(1.0, "0")] * (1 if group else 64))
    run.commit()
    return run


@pytest.fixture(scope="module")
def url(folder, growing, wide):
    RunDir(folder / "empty").create()
    runs = [chat_run(folder / "chat"), eventful_run(folder / "eventful"), eventful_run(folder / "doomed"), growing]
    with serving(*(run.path for run in runs), wide.path, folder / "empty") as url:
        yield url


@pytest.mark.parametrize(
    "view",
    [
        "rollout?group=1&unfold=true",
        "rollout?group=1&show=logprob",
        "rollout?group=2",
        "groups",
        "task?env=sums&task=1",
        "drops",
        f"groups?env={MARKUP}",
    ],
)
def test_markup_is_shown_as_text(page, url, view):
    visit(page, url, view)

    expect(page.locator("main")).to_contain_text(MARKUP)
    assert page.locator("main img, main script").count() == 0
    assert page.locator("b", has_text="bold").filter(has_not_text="<b>").count() == 0
    assert page.title().endswith("rollbus")


def test_control_characters_are_spelt_out(page, url):
    visit(page, url, "rollout?group=1&rollout=1")

    expect(page.get_by_role("article").first).to_contain_text(r"\u{1b}[2J\u{202e}gnp.exe")


def test_a_rollout_is_a_conversation_with_folded_reasoning_and_its_sibling_beside_it(page, url):
    visit(page, url, "rollout?group=0")
    right, wrong = page.get_by_role("article").all()

    assert right.locator("h4").all_text_contents() == ["System", "User", "Assistant", "Tool result", "Assistant"]
    expect(right.locator(".call")).to_contain_text('Calls weathercityZürich "HB"')
    expect(right.locator('[data-role="tool"] pre')).to_have_text(FORECAST)
    expect(wrong).to_contain_text("Take an umbrella.")
    assert [(row["Reward"], row["correct"]) for row in rows_of(page, "Rollouts")] == [("1", "1"), ("0", "0")]
    reasoning = right.get_by_text("I should ask for the forecast.")
    expect(reasoning).to_be_hidden()
    right.get_by_text("Reasoning, 30 characters").click()
    expect(reasoning).to_be_visible()


def test_tokens_are_coloured_by_weights_by_logprob_and_by_expert(page, url):
    def colours(address, selector):
        visit(page, url, f"rollout?group=0&beside=none&{address}")
        backgrounds = "spans => spans.map(span => [span.textContent, getComputedStyle(span).backgroundColor])"
        return page.locator(f".tokens {selector}").evaluate_all(backgrounds)

    none = "rgba(0, 0, 0, 0)"
    by_weights = [colour for _, colour in colours("show=weights", "span:not(.given)")]
    assert len(set(by_weights)) == 2
    assert by_weights[0] != by_weights[-1]
    assert {colour for _, colour in colours("show=logprob", ".given")} == {none}
    by_logprob = dict(colours("show=logprob", "span:not(.given)"))
    assert by_logprob["a"] != by_logprob["t"]
    by_expert = dict(colours("show=expert&layer=2", "span"))
    assert by_expert["a"] == by_expert["i"] != by_expert["e"]  # Their ids differ by 8 and by 4.
    assert none not in {colour for _, colour in colours("show=expert&layer=2&expert=2", "span")[:-1]}
    assert {colour for _, colour in colours("show=expert&layer=3&expert=2", "span")} == {none}


def test_expert_load_names_each_layers_busiest_expert(page, url):
    visit(page, url, "experts")

    assert [(row["Layer"], row["Busiest"]) for row in rows_of(page, "Expert load")] == [(n, n) for n in "1234"]


def test_filters_and_headings_narrow_and_sort_the_groups(page, url):
    def groups(address_part):
        wait_for_drawing(page, address_part)
        return [int(row["Group"]) for row in rows_of(page, "Groups")]

    visit(page, url, "groups?run=eventful/run")
    page.get_by_role("link", name="All steps").click()
    assert groups("first=1") == [0, 1, 2, 3, 4, 5, 6, 10]
    page.get_by_label("Outcome").select_option("trained")
    assert groups("fate=trained") == [0, 1, 3, 10]
    page.get_by_role("link", name="Mean reward").click()
    assert groups("sort=reward") == [1, 3, 0, 10]
    enter(page, "Text", "00")
    assert groups("text=00") == [0, 10]
    page.get_by_role("link", name="0", exact=True).and_(page.locator('[data-key="task 0"]')).click()
    assert groups("task?") == [0, 10]


def test_the_groups_of_a_live_run_follow_its_latest_step_and_keep_what_is_being_typed(page, url, growing):
    growing.finish(0, [(1.0, "0")])
    growing.commit()
    visit(page, url, "groups?run=growing/run")
    page.get_by_label("From step").fill("7")

    growing.finish(1, [(0.0, "5")])
    growing.commit()

    expect(page.get_by_role("heading", level=1)).to_have_text("Step 2")
    expect(page.get_by_role("table", name="Groups")).to_contain_text("11=")
    expect(page.get_by_label("From step")).to_have_value("7")
    expect(page.get_by_label("To step")).to_have_value("2")


def test_a_redraw_keeps_the_step_that_is_read_and_waits_for_a_drag(page, url):
    redraw = "dispatchEvent(new HashChangeEvent('hashchange'))"  # As a live run's next step would, without the wait.
    visit(page, url, "drops?find=stale")
    point_at_step(page, "dropped/stale", 2, 3)
    page.evaluate(redraw)
    wait_for_drawing(page, "drops")
    expect(chart(page, "dropped/stale")).to_contain_text("step 2")
    expect(chart(page, "dropped/stale")).to_contain_text("eventful/run 1")

    page.mouse.down()
    with page.expect_response(lambda response: "drops?run=wide" in response.url):
        page.evaluate(redraw)
    point_at_step(page, "dropped/stale", 1, 3)
    expect(page.locator("main")).to_have_attribute("aria-busy", "true")
    page.mouse.up()

    wait_for_drawing(page, "from=")


def test_a_run_without_a_reason_of_drops_has_zeros_beside_those_with_it(page, url):
    visit(page, url, "drops")

    expect(chart(page, "dropped/stale")).to_contain_text("wide/run 0")


def test_back_returns_to_the_same_place_and_a_large_group_shows_the_chosen_rollout(page, url):
    visit(page, url, "groups?run=wide/run")
    last = page.locator('[data-key="group 29"]')
    last.click()
    wait_for_drawing(page, "group=29")
    page.go_back()
    expect(last).to_be_in_viewport()

    visit(page, url, "rollout?run=wide/run&group=0&rollout=50")
    expect(page.get_by_role("link", name="Rollout 50")).to_be_in_viewport()


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ("groups?run=empty", "empty has not started yet"),
        ("time?run=empty", "has trained no step yet"),
        ("groups?run=other", "was not given this run"),
        ("rollout?group=99", "no result of group 99"),
        ("experts?run=eventful/run", "its model is dense"),
        ("evaluations", "has no evaluation"),
        ("constructor", "no such view"),
    ],
)
def test_what_cannot_be_shown_gets_a_message(page, url, view, message):
    visit(page, url, view)

    expect(page.get_by_role("alert")).to_contain_text(message)


def test_a_run_that_is_deleted_and_a_server_that_is_gone_get_a_message(page, url, folder):
    visit(page, url, "groups?run=doomed/run")

    shutil.rmtree(folder / "doomed")
    expect(page.get_by_role("status")).to_contain_text("no longer exists")
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_contain_text("server does not answer")
    page.context.set_offline(False)
    expect(page.get_by_role("status")).not_to_contain_text("server does not answer")


def test_an_answer_that_is_cut_short_is_asked_for_again(page, url):
    page.route("**/api/experts?*", lambda route: route.fulfill(content_type="application/json", body='{"layers": [1,'))
    visit(page, url, "experts")
    expect(page.get_by_role("alert")).to_contain_text("server does not answer")

    page.unroute_all()

    expect(page.get_by_role("table", name="Expert load")).to_be_visible()


@pytest.mark.parametrize("strips_prefix", [True, False])
def test_the_page_works_under_a_proxys_path(page, url, strips_prefix):
    prefix, outside = "/user/me/proxy/7655", []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(prefix):
                outside.append(self.path)
            viewer = http.client.HTTPConnection(urlsplit(url).netloc)
            path = self.path.removeprefix(prefix) if strips_prefix else self.path
            viewer.request("GET", path, headers={"Host": self.headers["Host"]})
            answer = viewer.getresponse()
            self.send_response(answer.status)
            self.send_header("Content-Type", answer.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(answer.read())
            viewer.close()

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            visit(page, f"http://127.0.0.1:{proxy.server_port}{prefix}/", "groups")
            page.locator('[data-key="group 0"]').click()
            expect(page.locator(".expected")).to_contain_text("No rain.")
        finally:
            proxy.shutdown()

    assert prefix in page.url
    assert outside == []
