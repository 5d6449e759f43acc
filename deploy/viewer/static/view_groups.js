// The view Groups: the groups of one step or of many, filtered and sorted.

import { changed, link, numberIn, parameters } from "./address.js";
import { anyOf, Controls, pager } from "./controls.js";
import { el, figures, fill, notice } from "./dom.js";
import { groupTable, searchStatus } from "./group_table.js";
import { counted, number } from "./numbers.js";
import { ask, search } from "./server.js";

const PAGE_SIZE = 50;
const STEP_FIGURES = {
  reward_mean: "Reward",
  entropy: "Entropy",
  completion_tokens: "Mean length",
  grad_norm: "Gradient norm",
  loss: "Loss",
  ref_kl: "KL to the reference",
  teacher_kl: "KL to the teacher",
  mismatch_kl: "KL engine to trainer",
  policy_lag: "Lag",
};
const FILTERS = "env task fate part min_reward max_reward min_length max_length finish text sampled_only".split(" ");

export function groupsView() {
  const controls = new Controls()
    .number("first", "From step", { min: 1 })
    .number("last", "To step", { min: 1 })
    .select("env", "Environment")
    .number("task", "Task", { min: 0 })
    .select("fate", "Outcome")
    .select("finish", "Finish reason")
    .select("part", "Reward or part")
    .number("min_reward", "Reward from", { step: "any" })
    .number("max_reward", "Reward to", { step: "any" })
    .number("min_length", "Length from", { min: 0 })
    .number("max_length", "Length to", { min: 0 })
    .text("text", "Text", "in the transcript")
    .checkbox("sampled_only", "only in replies")
    .button("Clear filters", Object.fromEntries([...FILTERS, "offset"].map((name) => [name, null])));
  const heading = el("div");
  const results = el("div.results");
  const view = { element: el("div", {}, heading, controls.element, results), draw };

  async function draw({ run, signal }) {
    const { first, last } = chosenSteps(run);
    const offer = (choices) => {
      const fates = new Set(["trained", "dropped", ...choices.fate, "superseded"]);
      controls.setOptions("env", anyOf(run.envs));
      controls.setOptions("fate", anyOf([...fates]));
      controls.setOptions("finish", anyOf(choices.finish));
      controls.setOptions("part", [["", "reward"], ...choices.part.map((part) => [part, part])]);
      controls.sync({ first, last });
    };
    if (!results.children.length) offer({ fate: [], finish: [], part: [] });
    view.isGrowing = first > run.last_step && run.state === "running";
    if (run.state === "not started") throw new Error(`${run.name} has not started yet.`);
    fill(heading, first === last ? await stepHeading(run, first, signal) : rangeHeading(run, first, last));

    const query = { ...parameters(), run: run.id, first, last, limit: PAGE_SIZE };
    const show = (found) => {
      offer(found.choices);
      const rows = groupTable(run, found.rows, { sortable: true });
      fill(
        results,
        searchStatus(found, first, last ?? run.last_step),
        found.total > 0 && rows,
        pager(found.kept, PAGE_SIZE),
      );
    };
    // The text may have to wait for the run's tasks to load, so the first rows of a new view come without it.
    if (!results.children.length) show(await ask("groups", query, signal));
    for await (const found of search({ ...query, previews: true }, signal)) show(found);
  }

  return view;
}

/** Without steps in the address, the view follows the latest. Without a last one, it goes on to the end. */
function chosenSteps(run) {
  const [first, last] = [numberIn(parameters().first), numberIn(parameters().last)];
  const latest = Math.max(run.last_step, run.first_step);
  if (first === null && last === null) return { first: latest, last: latest };
  return { first: first ?? Math.min(latest, last), last };
}

function stepsLink(label, first, last) {
  return el("a", { href: changed({ first, last, offset: null }), "data-key": label }, label);
}

function rangeHeading(run, first, last) {
  const title = el(
    "h1",
    {},
    last === null ? `Steps from ${number(first)} on` : `Steps ${number(first)} to ${number(last)}`,
  );
  return el("div.heading", {}, title, stepsLink("Latest step", null, null));
}

async function stepHeading(run, step, signal) {
  const { metrics, superseded, has_routes: hasRoutes } = await ask("step", { run: run.id, step }, signal);
  const title = el(
    "div.heading",
    {},
    el("h1", {}, `Step ${number(step)}`),
    step > run.first_step && stepsLink("Previous step", step - 1, step - 1),
    step <= run.last_step && stepsLink("Next step", step + 1, step + 1),
    stepsLink("All steps", run.first_step, null),
    hasRoutes && step <= run.last_step && el("a", { href: link("experts", { run: run.id, step }) }, "Expert load"),
  );
  const marks = run.marks.filter((mark) => mark.step === step).map((mark) => el("p.mark", {}, mark.text));
  const toSuperseded = el(
    "a",
    { href: changed({ fate: "superseded", offset: null }) },
    counted(superseded, "superseded group"),
  );
  return [
    title,
    step === run.last_step + 1 && notice("This step has not been filled. Only the groups dropped so far are listed."),
    step > run.last_step + 1 && notice(`The run has steps up to ${number(run.last_step)}.`),
    metrics && stepFigures(run, metrics),
    marks,
    superseded > 0 && el("p", {}, "Going back left ", toSuperseded, " before this step."),
  ];
}

function stepFigures(run, metrics) {
  const known = Object.entries(STEP_FIGURES).filter(([name]) => name in metrics);
  const href = link("rollout", { run: run.id, group: metrics.worst_group, rollout: metrics.worst_rollout });
  const worst = Number.isInteger(metrics.worst_group) && el("a", { href }, number(metrics.worst_log_ratio));
  return figures([...known.map(([name, label]) => [label, number(metrics[name])]), ["Worst log ratio", worst]]);
}
