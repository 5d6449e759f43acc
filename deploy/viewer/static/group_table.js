// The table of groups, and the line that says how far its search has come.

import { changed, link, parameters, stepLink } from "./address.js";
import { el, notice, table } from "./dom.js";
import { counted, number, rewardScale } from "./numbers.js";
import { heat } from "./theme.js";

const MOST_CHIPS = 32;

/** With `sortable`, each heading is a link that sorts by its column. */
export function groupTable(run, rows, { sortable }) {
  const heading = (key, label) => (sortable ? sortingHeading(key, label) : label);
  const hasText = sortable || rows.some((row) => "reply" in row);
  const headings = [
    heading("step", "Step"),
    "Group",
    heading("env", "Environment"),
    heading("task", "Task"),
    hasText && ["Prompt", "Expected", "Best reply"],
    heading("reward", parameters().part ? `Mean ${parameters().part}` : "Mean reward"),
    "Rollouts",
    heading("length", "Longest"),
    heading("finish", "Finish"),
    heading("fate", "Outcome"),
  ];
  const scale = rewardScale(rows.flatMap((row) => row.rewards));
  return table(
    "Groups",
    headings.flat(),
    rows.map((row) => groupRow(run, row, scale, hasText)),
  );
}

export function searchStatus(found, first, last) {
  const count = counted(found.total, "group");
  const kept = found.kept < found.total && `; the first ${number(found.kept)} in this order can be paged through`;
  const progress = el("progress", { value: found.reached_step - first, max: Math.max(last - first, 1) });
  const words = found.done ? [count, kept] : [`${count} so far; reading step ${number(found.reached_step)} `, progress];
  return [el("p.found", {}, words), found.problems.map((problem) => notice(problem))];
}

function sortingHeading(key, label) {
  const { sort = "step", descending } = parameters();
  const direction = sort === key && (descending ? "descending" : "ascending");
  const href = changed({ sort: key, descending: direction === "ascending", offset: null });
  return el("th", { "aria-sort": direction }, el("a", { href, "data-key": `sort ${key}` }, label));
}

function groupRow(run, row, scale, hasText) {
  const rolloutLink = (rollout) => link("rollout", { run: run.id, group: row.group, rollout });
  const chip = (reward, index) =>
    el(
      row.matching.includes(index) ? "a.chip" : "a.chip.unmatched",
      // The group's own link leads to the same page, which spares the keyboard a stop at every rollout.
      {
        href: rolloutLink(index),
        title: `rollout ${index}`,
        tabindex: -1,
        style: reward !== null && { background: heat(scale(reward)) },
      },
      number(reward),
    );
  const more = row.rewards.length > MOST_CHIPS && ` and ${row.rewards.length - MOST_CHIPS} more`;
  const text = (kind, value) => el(`td.text.${kind}`, {}, el("div", {}, value));
  return el(
    "tr",
    {},
    el("td", {}, el("a", { href: stepLink(run, row.step), tabindex: -1 }, row.step)),
    el(
      "td",
      {},
      el("a", { href: rolloutLink(row.shown ?? row.matching[0]), "data-key": `group ${row.group}` }, row.group),
    ),
    el("td", {}, row.env),
    el(
      "td",
      {},
      el(
        "a",
        { href: link("task", { run: run.id, env: row.env, task: row.task }), "data-key": `task ${row.group}` },
        row.task,
      ),
    ),
    hasText && [text("prompt", row.prompt), text("answer", row.answer), text("reply", row.reply)],
    el("td", {}, number(row.reward)),
    el("td.chips", {}, row.rewards.slice(0, MOST_CHIPS).map(chip), more),
    el("td", {}, number(row.length)),
    el("td", {}, row.finish.join(", ")),
    el(row.fate === "trained" ? "td" : "td.dropped", { title: row.detail || null }, row.fate),
  );
}
