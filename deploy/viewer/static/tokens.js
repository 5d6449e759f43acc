// A rollout token by token, coloured by logprob, by the version of the weights, or by expert.

import { el, fill } from "./dom.js";
import { number } from "./numbers.js";
import { seriesColour } from "./theme.js";

// A token with this logprob, or a lower one, has the full colour.
const DARKEST_LOGPROB = -6;
const GOLDEN_ANGLE = 137.508;
const KEYS_HELP = "Point at a token, or focus the text and press ← →.";

/** `by` is "logprob", "weights", "expert" or "plain". With `expert`, only that expert's tokens are coloured. */
export function tokenText(samples, by, expert) {
  const versions = [...new Set(samples.flatMap((sample) => sample.spans.map((span) => span.weights)))];
  const colourOf = {
    plain: () => null,
    logprob: (token) => token.weights && surprise(token.logprob),
    weights: (token) => token.weights && versionColour(versions.indexOf(token.weights)),
    expert: (token) => token.experts && expertColour(token.experts, expert),
  }[by];
  const key = (background, label) => el("span.chip", { style: { background } }, label);
  const legend = {
    plain: "Given text is grey.",
    logprob: ["Logprob ", [0, -1, -2, -4, DARKEST_LOGPROB].map((logprob) => key(surprise(logprob), logprob))],
    weights: ["Sampled from ", versions.map((label, index) => key(versionColour(index), label))],
    expert:
      expert === null
        ? "Each token has the colour of the first of its experts."
        : `Tokens that went through expert ${expert}.`,
  }[by];
  const block = (sample, index) => [
    index > 0 && el("p.mark", {}, "The history was rewritten here."),
    sampleText(tokensOf(sample), colourOf),
  ];
  return [el("p.legend", {}, legend), samples.map(block)];
}

/** A prompt may be long, so each text in `parent` starts a little above what the model wrote. */
export function scrollToSampled(parent) {
  for (const text of parent.querySelectorAll(".tokens")) {
    text.scrollTop = (text.querySelector("span:not(.given)")?.offsetTop ?? 0) - text.clientHeight / 3;
  }
}

function tokensOf({ ids, pieces, logprobs, spans, experts }) {
  const tokens = ids.map((id, index) => ({
    id,
    text: pieces[index],
    logprob: logprobs[index],
    experts: experts?.[index],
  }));
  for (const span of spans) {
    for (const token of tokens.slice(span.start, span.end)) token.weights = span.weights;
  }
  return tokens;
}

function sampleText(tokens, colourOf) {
  const spans = tokens.map((token, index) => {
    const background = colourOf(token);
    const attributes = { "data-index": index, style: background ? { background } : null };
    return el(token.weights ? "span" : "span.given", attributes, token.text.replaceAll("\n", "↵\n"));
  });
  const readout = el("p.token-readout", { "aria-live": "polite" }, KEYS_HELP);
  let current = null;
  const point = (index) => {
    spans[current]?.classList.remove("current");
    current = Math.min(Math.max(index, 0), spans.length - 1);
    spans[current].classList.add("current");
    fill(readout, describe(tokens[current], current));
  };
  const onmouseover = (event) => event.target.dataset.index && point(Number(event.target.dataset.index));
  const onkeydown = (event) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction || event.altKey || event.metaKey) return;
    event.preventDefault();
    point(
      current === null ? tokens.findIndex((token) => token.weights) : current + direction * (event.shiftKey ? 10 : 1),
    );
    spans[current].scrollIntoView({ block: "nearest" });
  };
  const attributes = { tabindex: 0, role: "application", "aria-label": `Tokens. ${KEYS_HELP}`, onmouseover, onkeydown };
  return el("div", {}, readout, el("pre.tokens", attributes, spans));
}

function describe(token, index) {
  const facts = [`token ${index}`, `id ${token.id}`, JSON.stringify(token.text)];
  if (token.weights) facts.push(`logprob ${number(token.logprob)}`, `weights ${token.weights}`);
  else facts.push("given");
  if (token.experts) facts.push(`experts ${token.experts.join(", ")}`);
  return facts.join(" · ");
}

function surprise(logprob) {
  const share = logprob === null ? 1 : Math.sqrt(Math.min(Math.max(logprob / DARKEST_LOGPROB, 0), 1));
  return `color-mix(in srgb, var(--surprise) ${Math.round(100 * share)}%, transparent)`;
}

function versionColour(index) {
  return `${seriesColour(index)}55`;
}

function expertColour(experts, chosen) {
  if (chosen !== null) return experts.includes(chosen) ? "var(--surprise)" : null;
  return `hsl(${(experts[0] * GOLDEN_ANGLE) % 360} 70% 50% / 0.35)`;
}
