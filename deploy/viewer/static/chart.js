// One chart over steps, drawn by uPlot. The mouse and the keyboard can each read it, zoom it and open a step.

import { change, numberIn, parameters } from "./address.js";
import { el, fill } from "./dom.js";
import { number, smoothed } from "./numbers.js";
import { colour } from "./theme.js";

export const CHART_HELP =
  "Click a step to open it, and drag to zoom. On a focused chart: ← → move, ↑ ↓ choose a line, Enter opens, + − zoom.";
const MARK_LETTERS = { restart: "R", fork: "F", change: "S" };
const WHOLE_STEPS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7].flatMap((power) => [power, 2 * power, 5 * power]);
const FEW_POINTS = 25;

/** Add the controls that every chart of a view obeys. */
export function addChartControls(controls) {
  return controls
    .slider("smooth", "Smoothing", 0.99)
    .number("from", "From step", { min: 0 })
    .number("to", "To step", { min: 0 })
    .button("Reset zoom", { from: null, to: null });
}

export class Chart {
  #area = el("div.plot", { tabindex: 0, role: "application", onkeydown: (event) => this.#press(event) });
  #readout = el("div.readout");
  #plot = null;
  #content = null;
  #steps = [];
  #values = [];
  #index = null;
  #chosen = 0;

  constructor(title, name, height = 150) {
    this.height = height;
    this.#area.style.minHeight = `${height}px`;
    this.#area.setAttribute("aria-label", `${title}. ${CHART_HELP}`);
    this.#area.addEventListener("focus", () => this.#readout.setAttribute("aria-live", "polite"));
    this.#area.addEventListener("blur", () => this.#readout.removeAttribute("aria-live"));
    const caption = el("figcaption", {}, el("b", {}, title), name !== title && el("code", {}, name));
    this.element = el("figure.chart", { "data-metric": name }, caption, this.#area, this.#readout);
    this.resizing = new ResizeObserver(() => this.#resize());
    this.resizing.observe(this.#area);
  }

  /**
   * Each of `lines` has a colour, perhaps a label, steps, values, and `open(step)`, which gives the address that a click leads to.
   * Each of `marks` has a step, a kind, a text and a colour. `span` is the first and the last step before any zoom.
   */
  show({ lines, marks = [], span, stacked = false }) {
    const { smooth, log, from, to } = parameters();
    const first = numberIn(from, span[0]);
    const range = [first, Math.max(numberIn(to, span[1]), first + 1)];
    const weight = Math.min(Math.max(numberIn(smooth, 0), 0), 0.99);
    this.#content = { lines, marks, span, range, stacked, weight, log: Boolean(log) && !stacked };
    this.#chosen = Math.min(this.#chosen, lines.length - 1);
    this.#draw();
  }

  close() {
    this.resizing.disconnect();
    this.#plot?.destroy();
  }

  #resize() {
    const width = this.#area.clientWidth;
    if (!this.#plot) this.#draw();
    else if (width && width !== this.#plot.width) this.#plot.setSize({ width, height: this.height });
  }

  #draw() {
    if (!this.#content || !this.#area.clientWidth) return;
    const { lines, weight, stacked, log } = this.#content;
    const tables = lines.map((line) => [line.steps, line.values, smoothed(line.steps, line.values, weight)]);
    const [steps, ...columns] = uPlot.join(tables);
    const stepRead = this.#steps[this.#index];
    this.#steps = steps;
    this.#values = lines.map((_, index) => columns[2 * index]);
    const smooth = lines.map((_, index) => columns[2 * index + 1]);
    const drawn = stacked ? stackedSeries(lines, smooth) : lineSeries(lines, this.#values, smooth, weight);
    const data = drawn.map((each) => (log ? each.data.map((value) => (value > 0 ? value : null)) : each.data));
    const options = this.#options(drawn.map((each) => each.style));
    // The step that was being read stays under the cursor, so that a click or Enter still opens it.
    const index = steps.indexOf(stepRead);
    if (index >= 0) options.hooks.ready = [(plot) => plot === this.#plot && this.#moveCursor(index)];
    this.#plot?.destroy();
    this.#plot = new uPlot(options, [steps, ...data], this.#area);
    this.#plot.over.addEventListener("click", () => this.#open());
    this.#index = index >= 0 ? index : null;
    this.#read();
  }

  #options(series) {
    const { range, log, stacked } = this.#content;
    const axis = { stroke: colour("faint"), font: "11px system-ui", ticks: { show: false } };
    axis.grid = { stroke: colour("line"), width: 1 };
    const labels = (_, values) => values.map((value) => (value === null ? "" : number(value)));
    const fromZero = (_, least, most) => [0, most * 1.05 || 1];
    const padded = (_, least, most) => (least || most ? uPlot.rangeNum(least, most, 0.1, true) : [0, 1]);
    return {
      width: this.#area.clientWidth,
      height: this.height,
      padding: [12, 20, 0, 0],
      legend: { show: false },
      series: [{}, ...series],
      scales: { x: { time: false, range }, y: log ? { distr: 3 } : { range: stacked ? fromZero : padded } },
      axes: [
        { ...axis, size: 24, incrs: WHOLE_STEPS, values: labels },
        { ...axis, size: 58, space: 26, values: labels },
      ],
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 6 }, bind: { dblclick: () => null } },
      hooks: {
        draw: [(plot) => this.#drawMarks(plot)],
        setCursor: [(plot) => this.#follow(plot)],
        setSelect: [(plot) => this.#zoomToSelection(plot)],
      },
    };
  }

  #drawMarks(plot) {
    const { ctx: context, bbox } = plot;
    context.save();
    context.font = `${10 * devicePixelRatio}px system-ui`;
    context.textAlign = "center";
    context.textBaseline = "bottom";
    context.lineWidth = devicePixelRatio;
    context.setLineDash([3 * devicePixelRatio, 3 * devicePixelRatio]);
    let lastLetter = -Infinity;
    for (const mark of this.#content.marks.toSorted((one, other) => one.step - other.step)) {
      const x = plot.valToPos(mark.step - 0.5, "x", true);
      if (x < bbox.left || x > bbox.left + bbox.width) continue;
      context.strokeStyle = context.fillStyle = mark.colour;
      context.beginPath();
      context.moveTo(x, bbox.top);
      context.lineTo(x, bbox.top + bbox.height);
      context.stroke();
      lastLetter = Math.max(x, lastLetter + 8 * devicePixelRatio);
      if (lastLetter - x < 20 * devicePixelRatio) context.fillText(MARK_LETTERS[mark.kind], lastLetter, bbox.top);
    }
    context.restore();
  }

  /** Read the step under the mouse, and choose the line that is nearest to it. */
  #follow(plot) {
    const { idx: index, top } = plot.cursor;
    if (index === null && document.activeElement === this.#area) return;
    this.#index = index ?? null;
    if (this.#index !== null && top > 0 && !this.#content.stacked) {
      const distances = this.#values.map((values) =>
        isValue(values[index]) ? Math.abs(plot.valToPos(values[index], "y") - top) || 0 : Infinity,
      );
      this.#chosen = distances.indexOf(Math.min(...distances));
    }
    this.#read();
  }

  /** Show each line's value at the cursor, or else its last value. */
  #read() {
    const { lines, marks } = this.#content;
    const index = this.#index;
    const values = lines.map((line, place) => {
      const value = index === null ? line.values.at(-1) : this.#values[place][index];
      const swatch = el("i.swatch", { style: { background: line.colour } });
      const isChosen = index !== null && place === this.#chosen && lines.length > 1;
      return el(isChosen ? "b" : "span", {}, swatch, line.label && `${line.label} `, number(value));
    });
    const here = marks.filter((mark) => mark.step === this.#steps[index]).map((mark) => mark.text);
    const step = el("span", {}, index === null ? "latest" : `step ${this.#steps[index]}`);
    fill(this.#readout, step, values, here.length > 0 && el("span.mark", {}, here.join("; ")));
  }

  #open() {
    if (this.#index === null) return;
    const hasValue = (place) => isValue(this.#values[place][this.#index]);
    const place = hasValue(this.#chosen) ? this.#chosen : this.#values.findIndex((_, each) => hasValue(each));
    location.hash = this.#content.lines[place].open(this.#steps[this.#index]);
  }

  #zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (width > 0)
      change({ from: Math.floor(plot.posToVal(left, "x")), to: Math.ceil(plot.posToVal(left + width, "x")) });
  }

  #press(event) {
    const { lines, range } = this.#content;
    const first = this.#steps.findIndex((step) => step >= range[0]);
    const last = this.#steps.findLastIndex((step) => step <= range[1]);
    const stride = event.shiftKey ? 10 : 1;
    const moveTo = (index) => first >= 0 && last >= first && this.#moveCursor(Math.min(Math.max(index, first), last));
    const choose = (by) => {
      this.#chosen = (this.#chosen + by + lines.length) % lines.length;
      moveTo(this.#index ?? last);
    };
    const actions = {
      ArrowLeft: () => moveTo(this.#index === null ? last : this.#index - stride),
      ArrowRight: () => moveTo(this.#index === null ? first : this.#index + stride),
      Home: () => moveTo(first),
      End: () => moveTo(last),
      ArrowUp: () => choose(-1),
      ArrowDown: () => choose(1),
      Enter: () => this.#open(),
      "+": () => this.#zoom(0.5),
      "=": () => this.#zoom(0.5),
      "-": () => this.#zoom(2),
    };
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  }

  #moveCursor(index) {
    this.#plot.setCursor({ left: this.#plot.valToPos(this.#steps[index], "x"), top: 0 }, false);
    this.#index = index;
    this.#read();
  }

  #zoom(factor) {
    const { range, span } = this.#content;
    const centre = this.#steps[this.#index] ?? (range[0] + range[1]) / 2;
    const half = Math.max((factor * (range[1] - range[0])) / 2, 1);
    const [from, to] = [Math.floor(centre - half), Math.ceil(centre + half)];
    change({ from: from > span[0] ? from : null, to: to < span[1] ? to : null });
  }
}

/** The charts of a view, by name. One that is shown again keeps its element. */
export class Charts {
  #charts = new Map();

  get(name, title = name, height = undefined) {
    if (!this.#charts.has(name)) this.#charts.set(name, new Chart(title, name, height));
    return this.#charts.get(name);
  }

  /** Fill `parent` with what `makeChildren` returns. A chart that it moves would otherwise lose the focus. */
  arrange(parent, makeChildren) {
    const focused = document.activeElement;
    fill(parent, makeChildren());
    if (parent.contains(focused)) focused.focus({ preventScroll: true });
  }

  close() {
    this.#charts.forEach((chart) => chart.close());
  }
}

function isValue(value) {
  return value !== null && value !== undefined;
}

/** With smoothing, each line has its raw values faintly behind it. The first line is painted last, as a parent over its fork. */
function lineSeries(lines, raw, smooth, weight) {
  const style = (line, stroke, width, points) => ({
    stroke,
    width,
    spanGaps: true,
    points: { show: points && line.steps.length <= FEW_POINTS, size: 5, fill: line.colour },
  });
  const behind = lines.map((line, index) => ({ data: raw[index], style: style(line, `${line.colour}44`, 1, false) }));
  const front = lines.map((line, index) => ({ data: smooth[index], style: style(line, line.colour, 1.5, true) }));
  return [...front, ...(weight ? behind : [])].reverse();
}

/** Each band is the sum up to its line. The tallest is painted first, and the others over it. */
function stackedSeries(lines, columns) {
  let below = columns[0].map(() => 0);
  const bands = lines.map((line, place) => {
    below = below.map((total, index) => total + (columns[place][index] ?? 0));
    const paths = uPlot.paths.bars({ size: [1, Infinity], gap: 0 });
    return { data: below, style: { fill: line.colour, width: 0, paths, points: { show: false } } };
  });
  return bands.reverse();
}
