// The page's state is its address, as in #/groups?run=demo&first=10. Only the fragment changes, so any proxy will do.

const KEPT_BETWEEN_VIEWS = ["run", "hide"];

export function currentView() {
  return location.hash.slice(2).split("?")[0] || "curves";
}

/** The address's parameters, as strings. */
export function parameters() {
  return Object.fromEntries(new URLSearchParams(location.hash.split("?").slice(1).join("?")));
}

/** The address of another view, for the same runs unless `values` names one. */
export function link(view, values = {}) {
  const present = parameters();
  const kept = Object.fromEntries(KEPT_BETWEEN_VIEWS.map((name) => [name, present[name]]));
  const query = queryString({ ...kept, ...values });
  return query ? `#/${view}?${query}` : `#/${view}`;
}

/** The present address with other `values`. */
export function changed(values) {
  return link(currentView(), { ...parameters(), ...values });
}

export function change(values) {
  location.hash = changed(values);
}

/** An empty value is left out. */
export function queryString(values) {
  const given = Object.entries(values).filter(([, value]) => ![undefined, null, false, ""].includes(value));
  return new URLSearchParams(given).toString();
}

export function stepLink(run, step, filters = {}) {
  return link("groups", { run: run.id, first: step, last: step, ...filters });
}

/** The number that a parameter holds, or `otherwise`. */
export function numberIn(text, otherwise = null) {
  return text && Number.isFinite(Number(text)) ? Number(text) : otherwise;
}
