// Knowing when the mouse is held down. A redraw at that time would end a drag, or take a link from under a click.

let released = Promise.resolve();
let release = () => {};

/** Resolves once no button is held on the view. */
export function pointerReleased() {
  return released;
}

function hold(event) {
  // A list of options takes the mouse for itself, and the page never hears of its release.
  if (event.button !== 0 || event.target.closest("select")) return;
  release();
  // The timeout lets the click that follows the release find its element.
  released = new Promise((resolve) => (release = () => setTimeout(resolve)));
}

document.querySelector("main").addEventListener("pointerdown", hold);
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => release());
addEventListener("pointermove", (event) => event.buttons === 0 && release());
