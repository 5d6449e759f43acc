// The views Curves and Drops: a chart for each metric, with the chosen runs laid over each other.

import { changed, link, numberIn, parameters, stepLink } from "./address.js";
import { addChartControls, CHART_HELP, Charts } from "./chart.js";
import { Controls } from "./controls.js";
import { el, fill, notice } from "./dom.js";
import { counted } from "./numbers.js";
import { ask } from "./server.js";

const CHARTS_AT_FIRST = 60;
const NAMES_IN_A_REQUEST = 60;
const MARKS_LISTED_OPEN = 4;
const MARK_WORDS = { restart: "R, restart", fork: "F, fork", change: "S, settings" };

export function curvesView() {
  return chartsView("No step has been trained yet.", async (runs, signal) => {
    const described = await Promise.all(runs.map((run) => ask("metrics", { run: run.id }, signal)));
    const titles = Object.assign({}, ...described.map((each) => each.titles));
    const names = [...new Set(described.flatMap((each) => each.names))];
    const read = (chosen) => Promise.all(runs.map((run) => readCurves(run, chosen, signal)));
    return { names, titles, read };
  });
}

export function dropsView() {
  return chartsView("No step has dropped a group.", async (runs, signal) => {
    const nothing = { steps: [], counts: {} };
    const drops = await Promise.all(
      runs.map((run) => (run.last_step ? ask("drops", { run: run.id }, signal) : nothing)),
    );
    const reasons = [...new Set(drops.flatMap((each) => Object.keys(each.counts)))].sort();
    const curvesOf = ({ steps, counts }) => {
      const valuesOf = (reason) => (Object.hasOwn(counts, reason) ? counts[reason] : steps.map(() => 0));
      return Object.fromEntries(reasons.map((reason) => [`dropped/${reason}`, { steps, values: valuesOf(reason) }]));
    };
    return { names: reasons.map((reason) => `dropped/${reason}`), titles: {}, read: () => drops.map(curvesOf) };
  });
}

export async function readCurves(run, names, signal) {
  const curves = {};
  for (let start = 0; start < names.length; start += NAMES_IN_A_REQUEST) {
    const some = names.slice(start, start + NAMES_IN_A_REQUEST).join("\n");
    Object.assign(curves, await ask("curves", { run: run.id, names: some }, signal));
  }
  return curves;
}

/** The marks of `runs`. One that a fork has from its parent is listed once. */
export function marksOf(runs) {
  const marks = new Map();
  for (const run of runs) {
    for (const mark of run.marks) {
      const key = `${mark.step} ${mark.text}`;
      if (!marks.has(key)) marks.set(key, { ...mark, run, colour: run.colour });
    }
  }
  return [...marks.values()].sort((one, other) => one.step - other.step);
}

/** A replay may begin at any step. */
export function spanOf(runs) {
  const first = Math.min(...runs.flatMap((run) => [run.first_step - 1, ...run.evaluated_steps.slice(0, 1)]));
  return [first, Math.max(...runs.flatMap((run) => [run.last_step, run.evaluated_steps.at(-1) ?? 0]))];
}

/** `describe` gives the metrics' `names` and `titles`, and a function that will `read` each run's curves of some. */
function chartsView(whenEmpty, describe) {
  const controls = addChartControls(new Controls().text("find", "Find a metric", "such as kl or env/")).checkbox(
    "log",
    "Log scale",
  );
  const markList = el("div.results");
  const sections = el("div.results");
  const charts = new Charts();

  async function draw({ runs, signal }) {
    controls.sync();
    const { names, titles, read } = await describe(runs, signal);
    const titleOf = (name) => (Object.hasOwn(titles, name) ? titles[name] : name);
    const find = (parameters().find ?? "").toLowerCase();
    const found = names.filter((name) => `${name} ${titleOf(name)}`.toLowerCase().includes(find));
    const bySection = groupBySection(found, titles);
    const shown = [...bySection.values()].flat().slice(0, numberIn(parameters().charts, CHARTS_AT_FIRST));
    const curves = await read(shown);

    const marks = marksOf(runs);
    const chartOf = (name) => charts.get(name, titleOf(name));
    const section = ([heading, own]) => {
      const elements = own.filter((name) => shown.includes(name)).map((name) => chartOf(name).element);
      return elements.length > 0 && [el("h2", {}, heading), el("div.charts", {}, elements)];
    };
    const more = el(
      "a",
      { href: changed({ charts: shown.length + CHARTS_AT_FIRST }), "data-key": "more" },
      "Show more",
    );
    drawMarks(markList, marks);
    charts.arrange(sections, () => [
      [...bySection].map(section),
      !found.length && notice(names.length ? "No metric has this in its name." : whenEmpty),
      found.length > shown.length && el("p", {}, `${counted(found.length - shown.length, "chart")} left out. `, more),
    ]);
    for (const name of shown) {
      const lines = runs
        .map((run, index) => lineOf(run, name, curves[index], runs.length > 1))
        .filter((line) => line.steps?.length);
      if (lines.length) chartOf(name).show({ lines, marks, span: spanOf(runs) });
    }
  }

  const element = el("div", {}, controls.element, el("p.faint", {}, CHART_HELP), markList, sections);
  return { element, draw, close: () => charts.close() };
}

function groupBySection(names, titles) {
  const sections = new Map(
    ["Main", "Dropped groups", "Environments", "Evaluations", "Time", "Others"].map((each) => [each, []]),
  );
  for (const name of names) sections.get(sectionOf(name, titles)).push(name);
  return sections;
}

function sectionOf(name, titles) {
  if (Object.hasOwn(titles, name)) return "Main";
  if (name.startsWith("dropped/")) return "Dropped groups";
  if (name.startsWith("env/")) return "Environments";
  if (name.startsWith("eval/")) return "Evaluations";
  return name.endsWith("_s") ? "Time" : "Others";
}

function lineOf(run, name, curves, isNamed) {
  return {
    label: isNamed && run.name,
    colour: run.colour,
    ...curves[name],
    open: (step) => addressOf(run, name, step),
  };
}

/** Where a click on a metric's step leads: to the groups or the tasks that its value came from. */
function addressOf(run, name, step) {
  const [section, owner] = name.split("/");
  if (section === "dropped") return stepLink(run, step, { fate: name.slice("dropped/".length) });
  const env = owner?.split(".")[0];
  if (section === "eval") return link("evaluations", { run: run.id, step, env });
  return stepLink(run, step, section === "env" ? { env } : {});
}

function drawMarks(parent, marks) {
  const isOpen = parent.querySelector("details")?.open ?? marks.length <= MARKS_LISTED_OPEN;
  const item = (mark) => [
    el("i.swatch", { style: { background: mark.colour } }),
    el("a", { href: stepLink(mark.run, mark.step) }, `${mark.run.name}, step ${mark.step}`),
    ` (${MARK_WORDS[mark.kind]}): ${mark.text}`,
  ];
  const summary = el(
    "summary",
    { "data-key": "marks" },
    counted(marks.length, "mark"),
    ": restarts, forks and changed settings",
  );
  const list = el(
    "ul.marks",
    {},
    marks.map((mark) => el("li", {}, item(mark))),
  );
  fill(parent, marks.length > 0 && el("details", { open: isOpen }, summary, list));
}
