// The frame around every view: the tabs, the runs and their warnings. It follows the address, and live runs.

import { currentView, link, parameters } from "./address.js";
import { el, fill, notice } from "./dom.js";
import { runBar, shownRuns } from "./run_bar.js";
import { ask, Unreachable } from "./server.js";
import { seriesColour, startTheme } from "./theme.js";
import { configView } from "./view_config.js";
import { curvesView, dropsView } from "./view_curves.js";
import { evaluationsView } from "./view_evaluations.js";
import { expertsView } from "./view_experts.js";
import { groupsView } from "./view_groups.js";
import { rolloutView } from "./view_rollout.js";
import { taskView } from "./view_task.js";
import { timeView } from "./view_time.js";

const POLL_MS = 2000;

// `make` returns the view's `element`, its `draw(scene)`, and perhaps `close()`. A view with a `parent` has no tab.
// One that `compares` shows all chosen runs, and the others show one.
const VIEWS = {
  curves: { title: "Curves", make: curvesView, compares: true },
  groups: { title: "Groups", make: groupsView },
  rollout: { title: "Rollout", make: rolloutView, parent: "groups", isFixed: true },
  task: { title: "Task", make: taskView, parent: "groups" },
  drops: { title: "Drops", make: dropsView, compares: true },
  evaluations: { title: "Evaluations", make: evaluationsView },
  experts: { title: "Experts", make: expertsView },
  time: { title: "Time", make: timeView },
  config: { title: "Config", make: configView, compares: true },
};

const main = document.querySelector("main");
const failure = el("div", { role: "alert" });
let runs = [];
let serverProblem = "";
let open = null;
let drawing = null;
let drawnVersions = "";
let mustRetry = false;
const scrollByAddress = new Map();

function scene() {
  const wanted = parameters().run;
  const coloured = runs.map((run, index) => ({ ...run, colour: seriesColour(index) }));
  const run = wanted ? coloured.find((each) => each.id === wanted) : coloured[0];
  const kind = Object.hasOwn(VIEWS, currentView()) ? VIEWS[currentView()] : null;
  return { kind, all: coloured, run, runs: kind?.compares ? shownRuns(coloured) : [run].filter(Boolean) };
}

function drawFrame() {
  const { kind, all, run, runs: shown } = scene();
  const tabs = Object.entries(VIEWS).filter(([, each]) => !each.parent);
  const isCurrent = (name) => name === (kind?.parent ?? currentView());
  const tab = ([name, each]) => el("a", { href: link(name), "aria-current": isCurrent(name) && "page" }, each.title);
  const problems = shown.flatMap((each) =>
    [each.problem, ...each.warnings].filter(Boolean).map((text) => `${each.name}: ${text}`),
  );
  replaceIfChanged("#tabs", tabs.map(tab));
  replaceIfChanged("#runs", [runBar(all, run, kind)]);
  replaceIfChanged(
    "#notices",
    [serverProblem, ...problems].filter(Boolean).map((text) => notice(text)),
  );
  document.title = [kind?.title, ...shown.map((each) => each.name), "rollbus"].filter(Boolean).join(" · ");
}

/** An element that stays keeps the focus, and a screen reader does not announce it again. */
function replaceIfChanged(selector, children) {
  const parent = document.querySelector(selector);
  const isSame = (child, index) => child.isEqualNode(parent.children[index]);
  if (children.length !== parent.children.length || !children.every(isSame)) fill(parent, children);
}

async function drawView() {
  drawing?.abort();
  const own = (drawing = new AbortController());
  const { kind, run, runs: shown } = scene();
  drawnVersions = versionsOf(shown);
  mustRetry = false;
  main.setAttribute("aria-busy", "true");
  try {
    showView(kind, kind?.compares ? "" : run?.id);
    if (!kind) throw new Error("There is no such view. Choose one above.");
    if (!shown.length)
      throw new Error(kind.compares ? "Choose a run above." : "The viewer was not given this run. Choose one above.");
    await open.view.draw({ run, runs: shown, signal: own.signal });
    fill(failure);
    open.view.element.classList.remove("failed");
  } catch (error) {
    if (own.signal.aborted) return;
    if (error instanceof TypeError) console.error(error);
    mustRetry = error instanceof Unreachable;
    fill(failure, notice(error.message));
    open.view?.element.classList.add("failed");
  }
  if (drawing !== own) return;
  drawing = null;
  main.setAttribute("aria-busy", "false");
}

function showView(kind, runId) {
  if (open && open.kind === kind && open.runId === runId) return;
  const hadFocus = main.contains(document.activeElement);
  open?.view?.close?.();
  open = { kind, runId, view: kind?.make() };
  fill(failure);
  main.replaceChildren(failure, open.view?.element ?? "");
  scrollTo(0, 0);
  if (hadFocus) main.focus({ preventScroll: true });
}

function versionsOf(shown) {
  return JSON.stringify(shown.map((run) => [run.version, run.problem]));
}

async function draw() {
  drawFrame();
  if (runs.length) await drawView();
}

/** Back and Forward return to where the reader was. The browser cannot do that, since a view is drawn too late for it. */
async function followAddress({ oldURL, newURL }) {
  scrollByAddress.set(oldURL, scrollY);
  const isReturn = history.state?.seen;
  history.replaceState({ seen: true }, "");
  await draw();
  if (isReturn && location.href === newURL && scrollY === 0) scrollTo(0, scrollByAddress.get(newURL) ?? 0);
}

async function poll() {
  try {
    if (!document.hidden || !runs.length) runs = (await ask("runs", {})).runs;
    serverProblem = "";
  } catch (error) {
    serverProblem = error.message;
  }
  drawFrame();
  const { kind, runs: shown } = scene();
  const hasGrown = !kind?.isFixed && (versionsOf(shown) !== drawnVersions || open?.view?.isGrowing);
  if (runs.length && !serverProblem && !drawing && (!open || mustRetry || hasGrown)) drawView();
  setTimeout(poll, POLL_MS);
}

document.querySelector("#skip").addEventListener("click", () => main.focus());
history.scrollRestoration = "manual";
history.replaceState({ seen: true }, "");
addEventListener("hashchange", followAddress);
startTheme(document.querySelector("#theme"), draw);
poll();
