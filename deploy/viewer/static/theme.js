// Light and dark. The page follows the system until the button is pressed.

const SERIES_COLOURS = 8;
const system = matchMedia("(prefers-color-scheme: dark)");

export function startTheme(button, onChange) {
  const show = (theme) => {
    document.documentElement.dataset.theme = theme;
    button.textContent = theme === "dark" ? "Light theme" : "Dark theme";
  };
  const preferred = () => localStorage.getItem("rollbus-theme") ?? (system.matches ? "dark" : "light");
  const update = () => {
    show(preferred());
    onChange();
  };
  button.addEventListener("click", () => {
    localStorage.setItem("rollbus-theme", preferred() === "dark" ? "light" : "dark");
    update();
  });
  system.addEventListener("change", update);
  show(preferred());
}

/** The value of one of the style sheet's colours, for a canvas. */
export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

export function seriesColour(index) {
  return colour(`series-${index % SERIES_COLOURS}`);
}

/** A background for text, from `low` at 0 to `high` at 1. */
export function heat(share) {
  return `color-mix(in oklab, var(--high) ${Math.round(100 * share)}%, var(--low))`;
}
