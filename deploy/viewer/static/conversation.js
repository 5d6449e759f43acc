// A rollout as a conversation.

import { el, notice } from "./dom.js";
import { counted } from "./numbers.js";

const FOLDED_SYSTEM_CHARACTERS = 400;
const FOLDED_CHARACTERS = 4000;
const ROLES = {
  system: "System",
  user: "User",
  assistant: "Assistant",
  tool: "Tool result",
  given: "Given to the model",
};

/** `samples` has the messages of each unbroken token sequence. With `unfolded`, nothing is folded at first. */
export function conversation(samples, unfolded) {
  const show = (each) => message(each, unfolded);
  return samples.map((messages, index) => {
    if (index === 0) return messages.map(show);
    // A later sample repeats the conversation up to the model's last turn.
    const firstSampled = messages.findIndex((each) => each.sampled);
    const given = firstSampled < 0 ? messages : messages.slice(0, firstSampled);
    const repeated = given.findLastIndex((each) => each.role === "assistant") + 1;
    const words = `The history was rewritten here. The model saw ${counted(repeated, "earlier message")} again`;
    return [
      repeated
        ? fold(words, unfolded, messages.slice(0, repeated).map(show))
        : el("p.mark", {}, "A new history begins here."),
      messages.slice(repeated).map(show),
    ];
  });
}

function message(each, unfolded) {
  const isKnown = Object.hasOwn(ROLES, each.role);
  const label = isKnown ? ROLES[each.role] : each.role;
  const isReply = each.role === "assistant";
  const heading = el("h4", {}, label, isReply && !each.sampled && ", given");
  return el(
    "section.message",
    { "data-role": each.role },
    heading,
    isReply ? reply(each, unfolded) : given(each, unfolded),
  );
}

function given({ role, text }, unfolded) {
  const limit = role === "system" ? FOLDED_SYSTEM_CHARACTERS : FOLDED_CHARACTERS;
  if (text.length <= limit) return el("pre", {}, text);
  return fold(`${text.slice(0, 50)}… (${counted(text.length, "character")})`, unfolded, el("pre", {}, text));
}

function reply({ reasoning, unfinished_reasoning: isUnfinished, text, calls, malformed_calls: malformed }, unfolded) {
  const words = `Reasoning, ${counted(reasoning.length, "character")}${isUnfinished ? ", never finished" : ""}`;
  const argument = ([name, value]) => [el("dt", {}, el("code", {}, name)), el("dd", {}, el("pre", {}, value))];
  const call = (each) =>
    el("div.call", {}, el("b", {}, `Calls ${each.name}`), el("dl", {}, each.arguments.map(argument)));
  return [
    (reasoning !== "" || isUnfinished) && fold(words, unfolded, el("pre.reasoning", {}, reasoning)),
    text !== "" && el("pre", {}, text),
    calls.map(call),
    malformed > 0 && notice(`${counted(malformed, "tool call")} could not be read.`),
    !text && !reasoning && !calls.length && el("p.faint", {}, "An empty reply."),
  ];
}

function fold(summary, open, content) {
  return el("details", { open }, el("summary", {}, summary), content);
}
