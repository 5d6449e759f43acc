// Asking the server. deploy/viewer/api.py has the questions.

import { queryString } from "./address.js";
import { pointerReleased } from "./pointer.js";

/** The server's answer did not arrive, so the same request may succeed later. */
export class Unreachable extends Error {}

/** The answer waits while the mouse is held down, since every answer leads to a redraw. */
export async function ask(question, values, signal) {
  const lost = () => {
    signal?.throwIfAborted();
    throw new Unreachable(
      "The viewer's server does not answer. Is `rollbus view` still running, and any tunnel to it?",
    );
  };
  const response = await fetch(`api/${question}?${queryString(values)}`, { signal }).catch(lost);
  if (!response.headers.get("content-type")?.includes("json")) {
    throw new Unreachable(`Something other than the viewer's server answered, with status ${response.status}.`);
  }
  const answer = await response.json().catch(lost); // The connection may also break after the headers.
  await pointerReleased();
  signal?.throwIfAborted();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/** Search a run's groups, and yield what has been found each time that the server has read further. */
export async function* search(values, signal) {
  let found;
  do {
    found = await ask("groups", values, signal);
    yield found;
  } while (!found.done);
}
