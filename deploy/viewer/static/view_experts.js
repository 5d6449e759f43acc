// The view Experts: how each layer spread one step's tokens over its experts.

import { numberIn, parameters, stepLink } from "./address.js";
import { anyOf, Controls } from "./controls.js";
import { el, fill, table } from "./dom.js";
import { counted, number } from "./numbers.js";
import { ask } from "./server.js";

// An expert with this load, or more, has the full colour.
const FULL_LOAD = 4;
const IDLE_LOAD = 0.1;
const HELP = "Point at an expert, or focus a layer and press ← →.";

export function expertsView() {
  const controls = new Controls().number("step", "Step", { min: 1 }).select("env", "Environment");
  const heading = el("div.heading");
  const results = el("div.results");

  async function draw({ run, signal }) {
    const step = numberIn(parameters().step, Math.max(run.last_step, 1));
    controls.setOptions("env", anyOf(run.envs));
    controls.sync({ step });
    fill(
      heading,
      el("h1", {}, `Expert load in step ${number(step)}`),
      el("a", { href: stepLink(run, step) }, "Its groups"),
    );
    const { layers, load, tokens, groups } = await ask("experts", { run: run.id, step, env: parameters().env }, signal);
    const readout = el("p.token-readout", { "aria-live": "polite" }, HELP);
    const key = (value) => el("span.chip", { style: { background: loadColour(value) } }, `${value}×`);
    const headings = ["Layer", `Experts 0 to ${load[0].length - 1}`, "Busiest", "Its load", `Under ${IDLE_LOAD}×`];
    fill(
      results,
      el(
        "p.legend",
        {},
        `Load is an expert's share of ${counted(tokens, "token")} from ${counted(groups, "group")}, divided by an even share: `,
        [0, 0.5, 1, 2, FULL_LOAD].map(key),
      ),
      readout,
      table(
        "Expert load",
        headings,
        layers.map((layer, index) => layerRow(layer, load[index], readout)),
      ),
    );
  }

  return { element: el("div", {}, heading, controls.element, results), draw };
}

function layerRow(layer, loads, readout) {
  const cells = loads.map((load, expert) => el("i", { "data-index": expert, style: { background: loadColour(load) } }));
  const most = Math.max(...loads);
  let current = null;
  const point = (expert) => {
    document.querySelector(".strip .current")?.classList.remove("current");
    current = Math.min(Math.max(expert, 0), loads.length - 1);
    cells[current].classList.add("current");
    fill(readout, `layer ${layer} · expert ${current} · load ${number(loads[current])}×`);
  };
  const onmouseover = (event) => event.target.dataset.index && point(Number(event.target.dataset.index));
  const onkeydown = (event) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (direction && !event.altKey && !event.metaKey) point(current === null ? 0 : current + direction);
  };
  const attributes = { tabindex: 0, role: "application", "aria-label": `Layer ${layer}. ${HELP}`, "data-key": layer };
  return el(
    "tr.layer",
    {},
    el("td", {}, layer),
    el("td.whole", {}, el("div.strip", { ...attributes, onmouseover, onkeydown }, cells)),
    el("td", {}, loads.indexOf(most)),
    el("td", {}, `${number(most)}×`),
    el("td", {}, loads.filter((load) => load < IDLE_LOAD).length),
  );
}

function loadColour(load) {
  const [name, share] = load < 1 ? ["idle", 1 - load] : ["busy", Math.min(Math.log(load) / Math.log(FULL_LOAD), 1)];
  return `color-mix(in oklab, var(--${name}) ${Math.round(100 * share)}%, var(--panel))`;
}
