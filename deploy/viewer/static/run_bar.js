// The list of runs under the tabs: boxes to choose those that are compared, or links to choose one.

import { change, currentView, link, parameters } from "./address.js";
import { el } from "./dom.js";
import { number } from "./numbers.js";

const FILTERS_FOR_ANY_RUN = [
  "first",
  "last",
  "env",
  "task",
  "held_out",
  "step",
  "sort",
  "descending",
  "from",
  "to",
  "smooth",
];

export function shownRuns(runs) {
  return runs.filter((run) => !hiddenIds().includes(run.id));
}

export function runBar(runs, chosen, kind) {
  const item = (run) => (kind?.compares ? box(run) : choice(run, run.id === chosen?.id, kind));
  return el("nav", { "aria-label": "Runs" }, runs.map(item));
}

function hiddenIds() {
  return (parameters().hide ?? "").split("\n").filter(Boolean);
}

function box(run) {
  const toggle = (event) => {
    const others = hiddenIds().filter((id) => id !== run.id);
    change({ hide: (event.target.checked ? others : [...others, run.id]).join("\n") });
  };
  const checked = !hiddenIds().includes(run.id);
  const input = el("input", { type: "checkbox", checked, onchange: toggle, "data-key": run.id });
  return el("label.run", { title: run.path }, input, description(run));
}

/** Another run has other groups, so a rollout's page leads to that run's table. */
function choice(run, isChosen, kind) {
  const present = parameters();
  const filters = Object.fromEntries(FILTERS_FOR_ANY_RUN.map((name) => [name, present[name]]));
  const href = kind?.isFixed ? link(kind.parent, { run: run.id }) : link(currentView(), { ...filters, run: run.id });
  return el(
    "a.run",
    { href, title: run.path, "aria-current": isChosen && "true", "data-key": run.id },
    description(run),
  );
}

function description(run) {
  const steps =
    run.trained_step > 0 && `, step ${number(run.trained_step)}${run.max_steps ? ` of ${number(run.max_steps)}` : ""}`;
  return [
    el("i.swatch", { style: { background: run.colour } }),
    el("b", {}, run.name),
    el("span.faint", {}, run.state, steps),
  ];
}
