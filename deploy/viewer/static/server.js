// Asking the server. deploy/viewer/api.py has the questions.

import { queryString } from "./address.js";

export async function ask(question, values, signal) {
  let response;
  try {
    response = await fetch(`api/${question}?${queryString(values)}`, { signal });
  } catch {
    signal?.throwIfAborted();
    throw new Error("The viewer's server does not answer. Is `rollbus view` still running, and any tunnel to it?");
  }
  if (!response.headers.get("content-type")?.includes("json")) {
    throw new Error(`Something other than the viewer's server answered, with status ${response.status}.`);
  }
  const answer = await response.json();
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
