// Form controls that each stand for one of the address's parameters.

import { change, changed, numberIn, parameters } from "./address.js";
import { el, fill } from "./dom.js";
import { number } from "./numbers.js";

/** A row of controls. It is made once for a view, so that nothing typed is lost when the view is drawn again. */
export class Controls {
  element = el("div.controls");
  #inputs = new Map();

  /** `options` has a value and a label for each. The value "" stands for no parameter. */
  select(name, label, options = []) {
    this.#add(name, label, el("select"));
    this.setOptions(name, options);
    return this;
  }

  text(name, label, placeholder) {
    return this.#add(name, label, el("input.wide", { type: "search", placeholder }));
  }

  number(name, label, { step = 1, min = null } = {}) {
    return this.#add(name, label, el("input", { type: "number", step, min }));
  }

  slider(name, label, max) {
    return this.#add(name, label, el("input", { type: "range", min: 0, max, step: 0.01 }));
  }

  checkbox(name, label) {
    return this.#add(name, label, el("input", { type: "checkbox" }));
  }

  button(label, values) {
    this.element.append(el("button", { onclick: () => change(values) }, label));
    return this;
  }

  /** A value that the address has stays on offer, even if `options` lacks it. */
  setOptions(name, options) {
    const input = this.#inputs.get(name);
    const chosen = parameters()[name] ?? "";
    const all =
      options.some(([value]) => String(value) === chosen) || !chosen ? options : [...options, [chosen, chosen]];
    if (input.dataset.options === JSON.stringify(all)) return;
    input.dataset.options = JSON.stringify(all);
    fill(
      input,
      all.map(([value, label]) => el("option", { value }, label)),
    );
    input.value = chosen;
  }

  setHidden(name, hidden) {
    this.#inputs.get(name).parentElement.hidden = hidden;
  }

  /** Show the address's values, or `defaults`. What is being typed stays, unless its own parameter has changed. */
  sync(defaults = {}) {
    const values = { ...defaults, ...parameters() };
    for (const [name, input] of this.#inputs) {
      const value = String(values[name] ?? (input.type === "range" ? 0 : ""));
      const parameter = parameters()[name] ?? "";
      const isBeingTyped = input.value !== input.dataset.shown && input.dataset.parameter === parameter;
      if (document.activeElement === input && (input.dataset.shown === value || isBeingTyped)) continue;
      Object.assign(input.dataset, { shown: value, parameter });
      if (input.type === "checkbox") input.checked = Boolean(value);
      else input.value = value;
    }
  }

  #add(name, label, input) {
    input.addEventListener("change", () => {
      change({ [name]: input.type === "checkbox" ? input.checked : input.value, offset: null });
    });
    this.#inputs.set(name, input);
    const isBox = input.type === "checkbox";
    this.element.append(isBox ? el("label.box", {}, input, label) : el("label", {}, el("span", {}, label), input));
    return this;
  }
}

/** Options for a filter: any value, or one of `values`. */
export function anyOf(values) {
  return [["", "any"], ...values.map((value) => [value, value])];
}

/** Links to the rows before and after those shown, by the parameter `offset`. */
export function pager(total, size) {
  const offset = numberIn(parameters().offset, 0);
  if (total <= size && !offset) return null;
  const to = (label, target) =>
    el("a", { href: changed({ offset: target || null }), "data-key": label, onclick: () => scrollTo(0, 0) }, label);
  return el(
    "nav.pager",
    { "aria-label": "Pages" },
    offset > 0 && to("Previous page", Math.max(offset - size, 0)),
    offset < total && el("span", {}, `${number(offset + 1)} to ${number(Math.min(offset + size, total))}`),
    offset + size < total && to("Next page", offset + size),
  );
}
