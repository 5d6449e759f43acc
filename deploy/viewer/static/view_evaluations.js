// The view Evaluations: an evaluation's metrics, and each task's reward in it and in those before.

import { link, parameters } from "./address.js";
import { anyOf, Controls, pager } from "./controls.js";
import { el, fill, notice, table } from "./dom.js";
import { counted, number, rewardScale } from "./numbers.js";
import { ask } from "./server.js";
import { heat } from "./theme.js";

const PAGE_SIZE = 100;
const ORDERS = {
  "": "task",
  worst: "lowest reward",
  best: "highest reward",
  fell: "largest fall",
  rose: "largest rise",
};

export function evaluationsView() {
  const controls = new Controls()
    .select("step", "Evaluation")
    .select("env", "Environment", anyOf([]))
    .select("order", "Sort by", Object.entries(ORDERS));
  const heading = el("div.heading.results");
  const results = el("div.results");

  async function draw({ run, signal }) {
    controls.setOptions("step", [
      ["", "the latest"],
      ...run.evaluated_steps.toReversed().map((step) => [step, `step ${step}`]),
    ]);
    controls.sync();
    controls.element.hidden = !run.evaluated_steps.length;
    if (controls.element.hidden)
      throw new Error(`${run.name} has no evaluation. A config's [eval] section asks for them.`);
    const found = await ask("evaluation", { ...parameters(), run: run.id, limit: PAGE_SIZE }, signal);
    controls.setOptions("env", anyOf(found.envs));
    fill(
      heading,
      el("h1", {}, `Evaluation of step ${number(found.step)}`),
      el("span.faint", {}, `weights ${found.weights}`),
    );
    fill(
      results,
      metricTable(found.metrics),
      found.problem ? notice(found.problem) : [el("h2", {}, counted(found.total, "task")), taskTable(run, found)],
      pager(found.total, PAGE_SIZE),
    );
  }

  return { element: el("div", {}, heading, controls.element, results), draw };
}

/** A row for each environment and split, and a column for each metric with its standard error. */
function metricTable(metrics) {
  const keys = Object.keys(metrics).map((key) => key.split("/"));
  const envs = [...new Set(keys.map(([, env]) => env))];
  const names = [...new Set(keys.map(([, , ...rest]) => rest.join("/")))].filter((name) => !name.endsWith("_stderr"));
  const cell = (env, name) => {
    const error = metrics[`eval/${env}/${name === "reward_mean" ? "reward" : name}_stderr`] ?? null;
    return el(
      "td",
      {},
      number(metrics[`eval/${env}/${name}`]),
      error !== null && el("span.faint", {}, ` ± ${number(error)}`),
    );
  };
  const rows = envs.map((env) =>
    el(
      "tr",
      {},
      el("td", {}, env),
      names.map((name) => cell(env, name)),
    ),
  );
  return table("Metrics", ["Environment", ...names], rows);
}

function taskTable(run, { steps, tasks }) {
  const scale = rewardScale(tasks.flatMap((each) => each.scores.map((score) => score?.reward)));
  const row = ({ env, task, split, answer, scores }) => {
    const cell = (score, index) => {
      if (!score) return el("td");
      const href = link("rollout", { run: run.id, evaluation: steps[index], env, task });
      const tabindex = index < steps.length - 1 && -1; // The task's own page has a link to each.
      if (score.failed) return el("td.dropped", {}, el("a", { href, tabindex }, score.failed));
      const title = `${score.passed} of ${score.rollouts} passed`;
      return el(
        "td",
        {},
        el("a.chip", { href, title, tabindex, style: { background: heat(scale(score.reward)) } }, number(score.reward)),
      );
    };
    const name = el("a", { href: link("task", { run: run.id, env, task, held_out: true }) }, task);
    return el(
      "tr",
      {},
      el("td", {}, env, split !== null && ` (${split})`),
      el("td", {}, name),
      el("td.text", {}, el("div", {}, answer)),
      scores.map(cell),
    );
  };
  return table("Tasks", ["Environment", "Task", "Expected", ...steps.map((step) => `Step ${step}`)], tasks.map(row));
}
