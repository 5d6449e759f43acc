// The view Task: every attempt at one task, in training and in evaluations.

import { link, numberIn, parameters } from "./address.js";
import { Charts } from "./chart.js";
import { Controls } from "./controls.js";
import { el, fill, notice, table } from "./dom.js";
import { groupTable, searchStatus } from "./group_table.js";
import { number } from "./numbers.js";
import { ask, search } from "./server.js";
import { seriesColour } from "./theme.js";
import { marksOf, spanOf } from "./view_curves.js";

const MOST_GROUPS = 1000;

export function taskView() {
  const controls = new Controls().number("task", "Task", { min: 0 }).button("Reset zoom", { from: null, to: null });
  const heading = el("div.heading");
  const [facts, curve, evaluated, trained] = [1, 2, 3, 4].map(() => el("div.results"));
  const charts = new Charts();

  async function draw({ run, signal }) {
    const { env, held_out: isHeldOut } = parameters();
    const task = numberIn(parameters().task, 0);
    const place = { run: run.id, env, task };
    controls.sync({ task });
    fill(heading, el("h1", {}, `Task ${task} of ${env}`));
    // An `eval.env` may have the name of an environment of training, and other tasks under the same numbers.
    const { evaluations: all, apart } = await ask("task", place, signal);
    const isTrained = run.envs.includes(env) && run.last_step > 0 && !(apart && isHeldOut);
    const evaluations = apart && isTrained ? [] : all;
    const rolloutLink = (values) => link("rollout", { run: run.id, ...values });
    const evaluationLink = (step) => rolloutLink({ evaluation: step, env, task });

    const drawCurve = (rows) => {
      const openGroup = (step) =>
        rolloutLink({ group: rows.find((row) => row.step === step && row.reward !== null).group });
      const lines = [
        { label: "training", colour: seriesColour(0), ...meansByStep(rows), open: openGroup },
        { label: "evaluation", colour: seriesColour(1), ...meansByStep(evaluations), open: evaluationLink },
      ].filter((line) => line.steps.length);
      const chart = charts.get("Mean reward", "Mean reward", 200);
      fill(curve, lines.length > 0 && chart.element);
      if (lines.length) chart.show({ lines, marks: marksOf([run]), span: spanOf([run]) });
    };
    fill(
      evaluated,
      evaluations.length > 0 && [el("h2", {}, "Evaluations"), evaluationTable(evaluations, evaluationLink)],
    );

    let described = null;
    const showAttempts = async (rows) => {
      drawCurve(rows);
      const latest = evaluations.at(-1);
      const source = rows.length ? { group: rows.at(-1).group } : latest && { evaluation: latest.step };
      if (!source || described === JSON.stringify(source)) return;
      described = JSON.stringify(source);
      fill(facts, taskText(await ask("attempt", { ...place, ...source }, signal)));
    };
    if (isTrained) {
      const query = { ...place, first: run.first_step, limit: MOST_GROUPS, previews: true };
      for await (const found of search(query, signal)) {
        const groups = found.rows.length > 0 && groupTable(run, found.rows, { sortable: false });
        fill(trained, el("h2", {}, "Training"), searchStatus(found, run.first_step, run.last_step), groups);
        await showAttempts(found.rows);
      }
    } else {
      fill(trained);
      await showAttempts([]);
    }
    if (!described) fill(facts, notice("The run has neither sampled nor evaluated this task."));
  }

  return {
    element: el("div", {}, heading, controls.element, facts, curve, evaluated, trained),
    draw,
    close: () => charts.close(),
  };
}

/** A step may have had the task more than once. */
function meansByStep(attempts) {
  const byStep = Map.groupBy(
    attempts.filter((each) => each.reward !== null),
    (each) => each.step,
  );
  const mean = (own) => own.reduce((total, each) => total + each.reward, 0) / own.length;
  return { steps: [...byStep.keys()], values: [...byStep.values()].map(mean) };
}

function taskText({ prompt, answer }) {
  const part = (label, text) => text !== null && el("section.expected", {}, el("h4", {}, label), el("pre", {}, text));
  return [part("Prompt", prompt), part("Expected answer", answer)];
}

function evaluationTable(evaluations, linkTo) {
  const row = ({ step, reward, passed, rollouts, failed }) =>
    el(
      "tr",
      {},
      el("td", {}, el("a", { href: linkTo(step) }, `Step ${step}`)),
      el("td", {}, number(reward)),
      failed ? el("td.dropped", {}, `failed as ${failed}`) : el("td", {}, `${passed} of ${rollouts}`),
    );
  return table("Evaluations", ["Evaluation", "Mean reward", "Passed"], evaluations.map(row));
}
