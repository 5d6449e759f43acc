// The view Config: the chosen runs' settings side by side.

import { parameters } from "./address.js";
import { Controls } from "./controls.js";
import { el, fill, table } from "./dom.js";
import { counted } from "./numbers.js";
import { ask } from "./server.js";

export function configView() {
  const controls = new Controls()
    .text("find", "Find a key", "such as trainer.")
    .checkbox("all", "Also the settings that are equal");
  const results = el("div.results");

  async function draw({ runs: chosen, signal }) {
    const runs = chosen.filter((run) => run.model);
    if (!runs.length) throw new Error("No chosen run has a config that can be read.");
    controls.sync();
    controls.setHidden("all", runs.length === 1);
    const configs = await Promise.all(runs.map((run) => ask("config", { run: run.id }, signal)));
    const { find = "", all } = parameters();
    const keys = [...new Set(configs.flatMap(Object.keys))].sort(
      (one, other) => one.includes(".") - other.includes(".") || one.localeCompare(other),
    );
    const differs = (key) => configs.some((config) => config[key] !== configs[0][key]);
    const shown = keys.filter((key) => key.includes(find) && (all || runs.length === 1 || differs(key)));
    const cell = (value) =>
      el("td.value", {}, value === undefined ? el("span.faint", {}, "unset") : el("code", {}, value));
    const row = (key) =>
      el(
        differs(key) ? "tr.differs" : "tr",
        {},
        el("th", { scope: "row" }, el("code", {}, key)),
        configs.map((config) => cell(config[key])),
      );
    fill(
      results,
      el(
        "p",
        {},
        runs.length > 1 && `These runs differ in ${counted(keys.filter(differs).length, "setting")}. `,
        "The values are those of each run's last step.",
      ),
      shown.length > 0 && table("Settings", ["Key", ...runs.map((run) => run.name)], shown.map(row)),
    );
  }

  return { element: el("div", {}, controls.element, results), draw };
}
