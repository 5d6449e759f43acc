// The view Time: where each step's time went.

import { numberIn, parameters, stepLink } from "./address.js";
import { addChartControls, CHART_HELP, Charts } from "./chart.js";
import { Controls } from "./controls.js";
import { el, table } from "./dom.js";
import { duration, sum } from "./numbers.js";
import { ask } from "./server.js";
import { seriesColour } from "./theme.js";
import { marksOf, readCurves, spanOf } from "./view_curves.js";

const BESIDE_TRAINING = {
  straggler_wait_s: "The step's wait for slow groups",
  engine_wait_s: "The engines' wait for weights",
  engine_pause_s: "The longest pause of an engine",
  weights_write_s: "Writing the weights",
  checkpoint_write_s: "Writing a checkpoint",
};

export function timeView() {
  const controls = addChartControls(new Controls());
  const results = el("div.results");
  const charts = new Charts();

  async function draw({ run, signal }) {
    controls.sync();
    const { names, step_parts: allParts } = await ask("metrics", { run: run.id }, signal);
    if (!names.includes("step_s")) throw new Error(`${run.name} has trained no step yet.`);
    // A run of an old format has only the whole time.
    const parts = names.includes("train_s") ? allParts : { step_s: "the whole step" };
    const [own, others] = [parts, BESIDE_TRAINING].map((each) =>
      Object.keys(each).filter((name) => names.includes(name)),
    );
    const curves = await readCurves(run, [...own, ...others], signal);
    const line = (name, label, colour) => ({ label, colour, ...curves[name], open: (step) => stepLink(run, step) });
    const lines = own.map((name, index) => line(name, parts[name], seriesColour(index)));
    const stack = charts.get("step_s", "Seconds of each step, by what the trainer was doing", 260);
    const otherChart = (name) => charts.get(name, BESIDE_TRAINING[name]);
    charts.arrange(results, () => [
      stack.element,
      totals(lines),
      el("h2", {}, "Beside the trainer, in seconds"),
      el(
        "div.charts",
        {},
        others.map((name) => otherChart(name).element),
      ),
    ]);
    const [first, last] = spanOf([run]);
    const frame = { marks: marksOf([run]), span: [first, last + 1] };
    stack.show({ ...frame, lines, stacked: true });
    others.forEach((name) => otherChart(name).show({ ...frame, lines: [line(name, null, run.colour)] }));
  }

  return {
    element: el("div", {}, controls.element, el("p.faint", {}, CHART_HELP), results),
    draw,
    close: () => charts.close(),
  };
}

/** Each part's time over the steps in view. */
function totals(lines) {
  const [from, to] = [numberIn(parameters().from, 0), numberIn(parameters().to, Infinity)];
  const inView = lines.map(({ steps, values }) =>
    values.filter((_, index) => steps[index] >= from && steps[index] <= to),
  );
  const whole = sum(inView.flat());
  const row = (line, index) => {
    const seconds = sum(inView[index]);
    const cells = [
      [el("i.swatch", { style: { background: line.colour } }), line.label],
      duration(seconds),
      duration(seconds / inView[index].length || 0),
      `${((100 * seconds) / whole || 0).toFixed(1)}%`,
    ];
    return el(
      "tr",
      {},
      cells.map((cell) => el("td", {}, cell)),
    );
  };
  return table("Time by part", ["In the steps shown", "Total", "Mean of a step", "Share"], lines.map(row));
}
