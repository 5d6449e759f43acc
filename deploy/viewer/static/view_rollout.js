// The view Rollout: one rollout of a group or of an evaluated task, with its task and its siblings.

import { changed, link, numberIn, parameters, stepLink } from "./address.js";
import { Controls } from "./controls.js";
import { conversation } from "./conversation.js";
import { el, fill, notice, table } from "./dom.js";
import { number, rewardScale } from "./numbers.js";
import { ask } from "./server.js";
import { heat } from "./theme.js";
import { scrollToSampled, tokenText } from "./tokens.js";

const WAYS_TO_SHOW = {
  "": "a conversation",
  plain: "tokens",
  logprob: "tokens, by logprob",
  weights: "tokens, by weight version",
  expert: "tokens, by expert",
};

export function rolloutView() {
  const controls = new Controls()
    .select("show", "Show as")
    .select("layer", "Layer")
    .number("expert", "Only expert", { min: 0 })
    .select("beside", "Beside it")
    .checkbox("unfold", "Unfold reasoning and long messages");
  controls.element.classList.add("results");
  controls.element.hidden = true;
  const top = el("div.results");
  const panes = el("div.panes.results");

  async function draw({ run, signal }) {
    const { group, evaluation, env, task, show = "" } = parameters();
    const place = { run: run.id, group, evaluation, env, task };
    const attempt = await ask("attempt", place, signal);
    const { rollouts, layout } = attempt;
    const chosen = numberIn(parameters().rollout, 0);
    const beside = parameters().beside === "none" ? null : numberIn(parameters().beside, contrasting(rollouts, chosen));
    const layer = show === "expert" ? numberIn(parameters().layer, layout?.moe_layers[0]) : null;

    const siblings = rollouts.map((each) => [each.rollout, `rollout ${each.rollout}`]);
    controls.setOptions(
      "show",
      Object.entries(WAYS_TO_SHOW).filter(([way]) => way !== "expert" || layout),
    );
    controls.setOptions(
      "layer",
      (layout?.moe_layers ?? []).map((each) => [each, each]),
    );
    controls.setOptions("beside", [["", "the most different reward"], ["none", "nothing"], ...siblings]);
    ["layer", "expert"].forEach((name) => controls.setHidden(name, show !== "expert"));
    controls.setHidden("unfold", show !== "");
    controls.sync({ layer });
    controls.element.hidden = !rollouts.length;

    const shown = rollouts.length ? [chosen, beside].filter((each) => each !== null) : [];
    const contents = await Promise.all(shown.map((rollout) => readRollout({ ...place, rollout, layer }, signal)));
    const overview = rollouts.length > 0 && siblingTable(rollouts, chosen, beside);
    fill(top, heading(run, attempt), el("div.overview", {}, overview, el("div", {}, taskFacts(attempt))));
    fill(
      panes,
      shown.map((rollout, index) => pane(rollout, rollouts[rollout], contents[index])),
    );
    scrollToChosen(top.querySelector(".siblings .scrolls"));
    scrollToSampled(panes);
  }

  return { element: el("div", {}, top, controls.element, panes), draw };
}

/** The table of a large group has a scroll bar of its own. */
function scrollToChosen(box) {
  const row = box?.querySelector("[aria-current]");
  if (!row) return;
  const below = row.offsetTop - box.scrollTop;
  if (below < 0 || below + row.offsetHeight > box.clientHeight) box.scrollTop = row.offsetTop - box.clientHeight / 2;
}

/** The sibling whose reward is furthest from that of the `chosen` rollout. */
function contrasting(rollouts, chosen) {
  const distance = (each) => Math.abs(each.reward - rollouts[chosen]?.reward) || 0;
  const others = rollouts.filter((each) => each.rollout !== chosen);
  return others.toSorted((one, other) => distance(other) - distance(one))[0]?.rollout ?? null;
}

async function readRollout(place, signal) {
  const { show, unfold, expert } = parameters();
  try {
    if (!show || !Object.hasOwn(WAYS_TO_SHOW, show))
      return conversation((await ask("conversation", place, signal)).samples, Boolean(unfold));
    return tokenText((await ask("tokens", place, signal)).samples, show, numberIn(expert));
  } catch (error) {
    signal.throwIfAborted();
    return notice(`This rollout cannot be shown: ${error.message}`);
  }
}

function heading(run, { kind, step, group, env, task, split, trained, dropped }) {
  const isEvaluation = kind === "eval";
  const outcome = dropped ? `dropped as ${dropped}` : isEvaluation ? "evaluated" : trained ? "trained" : "pending";
  const stepAddress = isEvaluation ? link("evaluations", { run: run.id, step }) : stepLink(run, step);
  return el(
    "div.heading",
    {},
    el("h1", {}, isEvaluation ? `Evaluation of task ${task}` : `Group ${group}`),
    el(dropped ? "span.dropped" : "span.faint", {}, outcome),
    split !== null && el("span.faint", {}, `split ${split}`),
    step !== null && el("a", { href: stepAddress }, `Step ${number(step)}`),
    el(
      "a",
      { href: link("task", { run: run.id, env, task, held_out: isEvaluation }) },
      `Task ${task} of ${env} over time`,
    ),
  );
}

function taskFacts({ drop_detail: detail, stack, prompt, answer, fields, rollouts }) {
  const fold = (summary, text, open) =>
    text && el("details", { open }, el("summary", {}, summary), el("pre", {}, text));
  return [
    detail ? notice(detail) : null,
    answer !== null && el("section.expected", {}, el("h4", {}, "Expected answer"), el("pre", {}, answer)),
    fold("The task's prompt", prompt, !rollouts.length),
    fold("The task's fields", fields === "{}" ? null : fields, false),
    fold("Where it failed", stack, true),
  ];
}

function siblingTable(rollouts, chosen, beside) {
  const parts = [...new Set(rollouts.flatMap((each) => Object.keys(each.metrics)))];
  const scale = rewardScale(rollouts.map((each) => each.reward));
  const chip = (reward) =>
    reward !== null && el("span.chip", { style: { background: heat(scale(reward)) } }, number(reward));
  const columns = [
    ["Reward", (each) => chip(each.reward)],
    ["Advantage", (each) => each.advantage !== null && number(each.advantage)],
    ["Passed", (each) => each.passed !== null && (each.passed ? "yes" : "no")],
    ...parts.map((part) => [part, (each) => number(each.metrics[part])]),
    ["Length", (each) => each.sampled_tokens !== null && number(each.sampled_tokens)],
    ["Finish", (each) => [each.finish_reason, each.masked && "masked"].filter(Boolean).join(", ")],
    ["Weights", (each) => each.weights.join(", ")],
    ["Engines", (each) => each.engines.join(", ")],
  ].filter(([, cell]) => rollouts.some(cell));
  const row = (each) => {
    const href = changed({
      rollout: each.rollout,
      beside: parameters().beside === String(each.rollout) ? null : parameters().beside,
    });
    const name = el("a", { href, "data-key": `rollout ${each.rollout}` }, `Rollout ${each.rollout}`);
    const side = { [chosen]: "left", [beside]: "right" }[each.rollout];
    return el(
      "tr",
      { "data-side": side, "aria-current": side === "left" && "true" },
      el("td", {}, name),
      columns.map(([, cell]) => el("td", {}, cell(each))),
    );
  };
  return el("div.siblings", {}, table("Rollouts", ["Rollout", ...columns.map(([label]) => label)], rollouts.map(row)));
}

function pane(index, rollout, content) {
  const facts = rollout && rollout.reward !== null && ` · reward ${number(rollout.reward)} · ${rollout.finish_reason}`;
  return el("article", { "aria-label": `Rollout ${index}` }, el("h3", {}, `Rollout ${index}`, facts), content);
}
