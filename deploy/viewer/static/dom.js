// Making elements. Every string becomes a text node or an attribute's value, so no text is ever read as markup.

// Control and bidirectional characters, and halves of surrogate pairs. Emoji and some scripts need the two joiners.
const HIDDEN = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}]/gu;

/** Write hidden characters as escapes, so that text cannot pass for other text. */
export function spellOut(text) {
  return text.replace(HIDDEN, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);
}

/** `tag` may have classes, as in "td.number". An attribute or a child that is null, undefined or false is left out. */
export function el(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (!isGiven(value)) continue;
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else element.setAttribute(key, value === true ? "" : value);
  }
  element.append(asFragment(children));
  return element;
}

/**
 * Replace the children of `parent`. If one had the focus, the new element with the same `data-key` or address gets it.
 * A table is scrolled as far as the one that it replaces.
 */
export function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const scrolled = [...parent.querySelectorAll(".scrolls")].map((box) => [box.scrollLeft, box.scrollTop]);
  parent.replaceChildren(asFragment(children));
  parent.querySelectorAll(".scrolls").forEach((box, index) => {
    if (scrolled[index]?.some(Boolean)) box.scrollTo(...scrolled[index]);
  });
  if (!focused || focused === parent) return;
  const keyOf = (element) => element.dataset.key ?? element.getAttribute("href");
  const candidates = [...parent.querySelectorAll("[data-key], a")];
  const successor = focused.isConnected ? focused : candidates.find((each) => keyOf(each) === keyOf(focused));
  successor?.focus({ preventScroll: true });
}

export function notice(...children) {
  return el("p.notice", {}, children);
}

/** A table that scrolls sideways if it must. A heading is a string, or a `th` of its own. */
export function table(caption, headings, rows) {
  const cells = headings.filter(isGiven).map((each) => (each instanceof Node ? each : el("th", {}, each)));
  const head = el("thead", {}, el("tr", {}, cells));
  return el("div.scrolls", {}, el("table", { "aria-label": caption }, head, el("tbody", {}, rows)));
}

/** A row of labelled figures. `pairs` has a label and a value for each. */
export function figures(pairs) {
  const given = pairs.filter(([, value]) => isGiven(value) && value !== "");
  return el(
    "dl.figures",
    {},
    given.map(([label, value]) => el("div", {}, el("dt", {}, label), el("dd", {}, value))),
  );
}

function isGiven(value) {
  return value !== null && value !== undefined && value !== false;
}

function asFragment(children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity).filter(isGiven)) {
    fragment.append(child instanceof Node ? child : spellOut(String(child)));
  }
  return fragment;
}
